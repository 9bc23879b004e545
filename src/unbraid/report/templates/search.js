// Reads what was typed in a table's search box: names of genes, cell types or samples, singly or as a list.

const GENE_COLUMNS = ["gene", "symbol", "id"];
const LONGEST_PHRASE = 6;

function wordsOf(text) {
  return text.toLowerCase().split(/[\s,;_]+/).filter(Boolean);
}

// A cell such as "NK | CD8 T" holds two names.
function namesIn(label) {
  return label.split(" | ");
}

// Maps each whole name of a column, and each run of words within one, to the labels that hold it.
function indexOf(column) {
  if (column.index) return column.index;
  const index = { names: new Map(), phrases: new Map() };
  const add = (map, key, code) => map.get(key)?.push(code) ?? map.set(key, [code]);
  column.labels.forEach((label, code) => {
    for (const words of namesIn(label).map(wordsOf)) {
      add(index.names, words.join(" "), code);
      for (let start = 0; start < words.length; start++) {
        const last = Math.min(words.length, start + LONGEST_PHRASE);
        for (let end = start + 1; end <= last; end++) add(index.phrases, words.slice(start, end).join(" "), code);
      }
    }
  });
  column.index = index;
  return index;
}

// The longest run of the first words that is a whole name or, failing that, whole words of one.
// A name that is both a gene and a cell type, such as CD14, is read as the gene: types have a menu.
function firstMatch(columns, words) {
  const genesFirst = columns.toSorted((a, b) => GENE_COLUMNS.includes(b.name) - GENE_COLUMNS.includes(a.name));
  for (let length = Math.min(words.length, 2 * LONGEST_PHRASE); length > 0; length--) {
    const phrase = words.slice(0, length).join(" ");
    for (const [kind, order] of [["names", genesFirst], ["phrases", columns]]) {
      const column = order.find((column) => indexOf(column)[kind].has(phrase));
      if (column) return { column, codes: indexOf(column)[kind].get(phrase), length };
    }
  }
}

// For a name that is still being typed.
function startingWith(columns, start) {
  for (const column of columns) {
    const codes = [...indexOf(column).phrases].filter(([phrase]) => phrase.startsWith(start)).flatMap(([, codes]) => codes);
    if (codes.length) return { column, codes };
  }
}

// Returns the codes wanted in each column, and the words that name nothing.
function readSearch(text, columns) {
  const searched = columns.filter((column) => !column.numbers);
  const wanted = new Map();
  const unknown = [];
  const want = ({ column, codes }) => wanted.set(column, [...(wanted.get(column) ?? []), ...codes]);
  const items = text.split(/[,;]/).map(wordsOf).filter((words) => words.length);
  for (let words of items) {
    while (words.length) {
      const match = firstMatch(searched, words);
      if (match) want(match);
      else unknown.push(words[0]);
      words = words.slice(match?.length ?? 1);
    }
  }
  const partial = unknown.length && items.length === 1 && startingWith(searched, items[0].join(" "));
  if (partial) return { wanted: new Map([[partial.column, partial.codes]]), unknown: [] };
  return { wanted, unknown };
}
