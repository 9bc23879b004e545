// Filters, sorts, prints and downloads a table. _tables.py describes how its columns are stored.

const MORE_ROWS = 100;
const PRINTED_ROWS = 1000;

async function unpack(script) {
  const binary = atob(script.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let place = 0; place < bytes.length; place++) bytes[place] = binary.charCodeAt(place);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function counted(n, noun) {
  return `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
}

// As in the command's own files, text that a spreadsheet would run as a formula gets an apostrophe first.
function csvText(text) {
  const safe = /^[=+\-@\t\r]/.test(text) && isNaN(text) ? `'${text}` : text;
  return /[",\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}

class Table {
  constructor(box, { columns, calls, signed }) {
    Object.assign(this, { box, columns, calls });
    this.signed = this.column(signed);
    this.form = box.querySelector("form");
    this.allRows = Array.from(columns[0].codes.keys());
    this.page = Number(box.dataset.page);
    this.limit = this.page;
    this.sorting = null;
    this.headings = [...box.querySelectorAll("th")];
    this.listen();
  }

  column(name) {
    return this.columns.find((column) => column.name === name);
  }

  label(name, row) {
    const column = this.column(name);
    return column?.labels[column.codes[row]];
  }

  // The names in a form's `elements` are its controls' own. A table that lacks a control gives undefined.
  control(name) {
    return this.form?.elements.namedItem(name) ?? undefined;
  }

  listen() {
    const find = (selector) => this.box.querySelector(selector);
    this.headings.forEach((heading, place) => {
      // Not a button, which browsers leave out of the headings that they repeat on each printed page.
      heading.tabIndex = 0;
      heading.onclick = () => this.change({ sorting: { place, sign: heading.ariaSort === "ascending" ? -1 : 1 } });
      heading.onkeydown = (event) => event.key === "Enter" && heading.click();
    });
    find(".more").onclick = () => this.change({ limit: this.limit + MORE_ROWS });
    find(".download").onclick = () => this.download(this.found, this.found.length < this.allRows.length ? "-filtered" : "");
    find(".download-all").onclick = () => this.download(this.allRows, "");
    if (!this.form) return;
    this.form.hidden = false;
    this.form.onsubmit = (event) => event.preventDefault();
    this.form.oninput = () => this.change({ limit: this.page });
  }

  change(settings) {
    Object.assign(this, settings);
    this.update();
    this.box.dispatchEvent(new Event("tablechange", { bubbles: true }));
  }

  get state() {
    const controls = [...(this.form?.elements ?? [])].map(({ value, checked }) => ({ value, checked }));
    return { controls, limit: this.limit, sorting: this.sorting };
  }

  set state({ controls, limit, sorting }) {
    controls.forEach((saved, place) => Object.assign(this.form.elements[place] ?? {}, saved));
    Object.assign(this, { limit, sorting });
  }

  update() {
    const { wanted, unknown } = readSearch(this.control("search")?.value ?? "", this.columns);
    // Whoever asks for a gene or a set by name wants its rows, called or not.
    const isNamed = [...wanted.keys()].some(({ name }) => [...GENE_COLUMNS, "gene_set"].includes(name));
    this.callsOnly = Boolean(this.control("calls")?.checked) && !isNamed;
    if (this.control("calls")) this.control("calls").parentNode.hidden = isNamed;
    this.unknown = unknown;
    this.isFiltered = wanted.size > 0 || unknown.length > 0;
    const tests = unknown.length && !wanted.size ? [() => false] : [...this.searchTests(wanted), ...this.menuTests()];
    if (this.callsOnly) tests.push((row) => this.calls[row]);
    this.found = this.sorted(this.allRows.filter((row) => tests.every((test) => test(row))));
    this.draw(this.limit);
  }

  // Names in one column are alternatives, and each column must match: "ISG15, IFI6, B" gives two genes in B cells.
  searchTests(wanted) {
    const tests = { gene: [], other: [] };
    for (const [column, codes] of wanted) {
      const chosen = new Set(codes);
      tests[GENE_COLUMNS.includes(column.name) ? "gene" : "other"].push((row) => chosen.has(column.codes[row]));
    }
    return tests.gene.length ? [...tests.other, (row) => tests.gene.some((test) => test(row))] : tests.other;
  }

  menuTests() {
    const tests = [];
    for (const { name, value } of this.form?.querySelectorAll("select") ?? []) {
      if (!value) continue;
      const column = name === "direction" ? this.signed : this.column(name);
      const passes = (label) => (name === "direction" ? Math.sign(label) === Number(value) : namesIn(label).includes(value));
      const isWanted = column.labels.map(passes);
      tests.push((row) => isWanted[column.codes[row]]);
      this.isFiltered = true;
    }
    return tests;
  }

  sorted(rows) {
    for (const heading of this.headings) heading.ariaSort = null;
    if (!this.sorting) return rows;
    const { place, sign } = this.sorting;
    const { labels, codes, numbers } = this.columns[place];
    this.headings[place].ariaSort = sign > 0 ? "ascending" : "descending";
    const order = [...labels.keys()];
    const compare = new Intl.Collator("en", { numeric: true }).compare;
    if (!numbers) order.sort((a, b) => compare(labels[a], labels[b]));
    const ranks = new Int32Array(labels.length);
    order.forEach((code, rank) => (ranks[code] = labels[code] === "" ? labels.length : sign * rank));
    return rows.sort((a, b) => ranks[codes[a]] - ranks[codes[b]]);
  }

  draw(limit) {
    const find = (selector) => this.box.querySelector(selector);
    const shown = this.found.slice(0, limit);
    find("tbody").replaceChildren(...shown.map((row) => this.line(row)));
    if (this.form) find("[role=status]").textContent = this.status(shown.length);
    const isWhole = this.found.length === this.allRows.length;
    find(".more").hidden = shown.length === this.found.length;
    find(".download").textContent = isWhole ? "Download" : `Download ${counted(this.found.length, "row")}`;
    find(".download").hidden = !this.found.length;
    find(".download-all").hidden = isWhole;
  }

  line(row) {
    const hasView = document.getElementById("gene-view");
    const cells = this.columns.map(({ name, labels, codes }, place) => {
      const text = labels[codes[row]];
      const content = name === "gene" && hasView ? element("a", { href: geneAddress(text) }, text) : text;
      return element("td", { className: this.headings[place].className }, content);
    });
    return element("tr", { className: this.calls?.[row] ? "call" : "" }, ...cells);
  }

  status(nShown) {
    const missing = this.unknown.length ? ` Not in this table: ${this.unknown.join(", ")}.` : "";
    if (this.found.length) {
      return `${nShown.toLocaleString("en")} of ${counted(this.found.length, this.callsOnly ? "call" : "row")}${missing && "."}${missing}`;
    }
    if (missing || !this.callsOnly) return `No row matches.${missing}`;
    return this.isFiltered ? "No call matches." : "Nothing is called.";
  }

  download(rows, suffix) {
    const cells = this.columns.map(({ labels, numbers }) => numbers ?? labels.map(csvText));
    const lines = rows.map((row) => this.columns.map(({ codes }, place) => cells[place][codes[row]]).join(","));
    const heading = this.columns.map(({ name }) => csvText(name)).join(",");
    // Without the byte-order mark, Excel garbles names such as IFN-β.
    const file = new Blob(["\ufeff", heading, "\n", lines.join("\n"), "\n"], { type: "text/csv" });
    element("a", { href: URL.createObjectURL(file), download: `${this.box.id}${suffix}.csv` }).click();
  }
}
