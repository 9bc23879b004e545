// The view of one gene: its rows in the page's tables, with their intervals drawn, and its value in each sample.

// Okabe and Ito's scheme, as in the figures.
const GROUP_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"];

function geneAddress(name) {
  return `#gene=${encodeURIComponent(name)}`;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// The scale that takes `low` to `start` and `high` to `end`.
function scale(low, high, start, end) {
  return (value) => start + ((value - low) / (high - low || 1)) * (end - start);
}

// About four round numbers between two.
function ticks(low, high) {
  const rough = (high - low || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, place) => Number(((first + place) * step).toPrecision(6)));
}

function fillTable(table, headings, rows) {
  table.tHead.replaceChildren(element("tr", {}, ...headings));
  table.tBodies[0].replaceChildren(...rows);
}

class GeneView {
  constructor(box, tables, values) {
    Object.assign(this, { box, values });
    this.sources = JSON.parse(box.dataset.sources)
      .filter(([id]) => tables.has(id))
      .map(([id, label]) => ({ table: tables.get(id), label }));
    this.names = [...new Set(this.sources.flatMap(({ table }) => table.column("gene").labels))].filter(Boolean).sort();
    this.input = box.querySelector("input");
    this.input.oninput = () => this.suggest();
    box.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      location.hash = geneAddress(this.input.value.trim());
    };
    box.hidden = false;
  }

  suggest() {
    const start = this.input.value.trim().toLowerCase();
    const names = this.names.filter((name) => name.toLowerCase().startsWith(start)).slice(0, 12);
    this.box.querySelector("datalist").replaceChildren(...names.map((value) => element("option", { value })));
  }

  // Shows the gene that the address names, so that Back returns to the last one.
  followAddress() {
    const asked = new URLSearchParams(location.hash.slice(1)).get("gene");
    const name = asked ?? this.box.dataset.first;
    const changes = this.sources.flatMap((source) => this.changes(source, name));
    this.input.value = name;
    this.box.querySelector("[role=status]").textContent = changes.length || !name ? "" : `${name} is not among the tested genes.`;
    this.box.querySelector(".row").hidden = !changes.length;
    if (changes.length) this.drawChanges(changes);
    if (changes.length && this.values) this.drawValues(changes[0]);
    if (asked !== null) this.box.scrollIntoView();
  }

  changes({ table, label }, name) {
    const named = GENE_COLUMNS.map((key) => table.column(key)).filter(Boolean);
    const tests = named.map(({ labels, codes }) => {
      const isNamed = labels.map((text) => text.toLowerCase() === name.toLowerCase() && text !== "");
      return (row) => isNamed[codes[row]];
    });
    const changes = table.allRows.filter((row) => tests.some((test) => test(row))).map((row) => ({
      gene: table.label("symbol", row) ?? table.label("gene", row),
      id: table.label("id", row) ?? table.label("gene", row),
      contrast: [table.label("target", row), table.label("contrast", row)].filter(Boolean).join(": "),
      where: label ?? table.label("cell_type", row).replace(/^all$/, "All types together"),
      within: table.label("cell_types", row),
      estimate: table.label(table.signed?.name, row) ?? "",
      lower: table.label("lower", row) ?? "",
      upper: table.label("upper", row) ?? "",
      q: table.label("q", row) ?? "",
      isCall: table.calls?.[row],
    }));
    return changes.sort((a, b) => a.where.localeCompare(b.where, "en", { numeric: true }));
  }

  drawChanges(changes) {
    const numbers = changes.flatMap(({ estimate, lower, upper }) => [estimate, lower, upper].map(parseFloat)).filter(isFinite);
    const reach = 1.1 * Math.max(0, ...numbers.map(Math.abs)) || 1;
    const hasIds = new Set(changes.map(({ id }) => id)).size > 1;
    const blocks = new Map();
    for (const change of changes) {
      const title = [change.contrast, hasIds ? change.id : ""].filter(Boolean).join(", ");
      blocks.set(title, [...(blocks.get(title) ?? []), change]);
    }
    const rows = [...blocks].flatMap(([title, block]) => [
      ...(blocks.size > 1 ? [element("tr", {}, element("th", { colSpan: 5 }, title))] : []),
      ...block.map((change) => this.changeLine(change, scale(-reach, reach, 0, 100))),
    ]);
    const headings = [
      element("th", {}, element("em", {}, changes[0].gene), " in"),
      element("th", { className: "bar" }, element("span", {}, "down"), " ", element("span", {}, "up")),
      element("th", { className: "number" }, "log2fc"),
      element("th", { className: "number interval" }, "90% interval"),
      element("th", { className: "number" }, "q"),
    ];
    fillTable(this.box.querySelector(".changes table"), headings, rows);
  }

  changeLine({ where, within, estimate, lower, upper, q, isCall }, toPercent) {
    const x = (text, otherwise) => `${isFinite(parseFloat(text)) ? toPercent(parseFloat(text)) : otherwise}%`;
    const color = !isCall ? "#8c959f" : estimate > 0 ? "#b2182b" : "#2166ac";
    const bar = shape("svg", { height: 14, "aria-hidden": true }, shape("line", { x1: "50%", x2: "50%", y2: 14, stroke: "#59636e" }));
    if (lower && upper) bar.append(shape("line", { x1: x(lower, 0), x2: x(upper, 100), y1: 7, y2: 7, stroke: color, "stroke-width": 2 }));
    if (estimate) bar.append(shape("circle", { cx: x(estimate), cy: 7, r: 3.5, fill: color }));
    const place = isCall && within && within !== "any" ? ` (in ${namesIn(within).join(" or ")})` : "";
    return element(
      "tr",
      { className: isCall ? "call" : "" },
      element("td", {}, where + place),
      element("td", { className: "bar" }, bar),
      element("td", { className: "number" }, estimate),
      element("td", { className: "number interval" }, lower && upper ? `${lower} to ${upper}` : ""),
      element("td", { className: "number" }, q),
    );
  }

  drawValues({ gene, id }) {
    const { genes, samples, groups, groupName, unit, numbers, codes } = this.values;
    const start = genes.indexOf(id) * samples.length;
    const box = this.box.querySelector(".values");
    box.hidden = start < 0;
    if (start < 0) return;
    const values = codes.slice(start, start + samples.length).map((code) => numbers[code]);
    box.querySelector(".plot").replaceChildren(this.plot(values, `${gene}, ${unit}`));
    const cell = (tag) => (text, place) => element(tag, { className: place === 2 ? "number" : "" }, text);
    const rows = samples.map((name, place) => element("tr", {}, ...[name, groups[place], values[place]].map(cell("td"))));
    fillTable(box.querySelector("table"), ["sample", groupName, unit].map(cell("th")), rows);
  }

  // A strip of points for each group or, where the groups are numbers, a scatter plot.
  plot(values, title) {
    const { samples, groups, groupName } = this.values;
    const [width, height, left, top, bottom] = [380, 280, 56, 28, 225];
    const text = (x, y, anchor, words, more) => shape("text", { x, y, "text-anchor": anchor, ...more }, words);
    const svg = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, text(left, 14, "start", title));
    const highest = 1.05 * Math.max(...values) || 1;
    const y = scale(0, highest, bottom, top);
    for (const tick of ticks(0, highest)) {
      svg.append(shape("line", { x1: left, x2: width, y1: y(tick), y2: y(tick), stroke: "#d8dee4" }));
      svg.append(text(left - 6, y(tick) + 4, "end", tick.toLocaleString("en")));
    }
    const levels = [...new Set(groups)];
    const onScale = typeof groups[0] === "number";
    const [low, high] = onScale ? [Math.min(...groups), Math.max(...groups)] : [-0.5, levels.length - 0.5];
    const x = scale(low, high, left + 8, width - 8);
    const isCrowded = !onScale && levels.some((level) => 7 * level.length > (width - left) / levels.length);
    for (const [at, name] of onScale ? ticks(low, high).map((tick) => [tick, tick]) : levels.entries()) {
      const slant = isCrowded ? { transform: `rotate(-25 ${x(at)} ${bottom + 16})` } : {};
      svg.append(text(x(at), bottom + 16, isCrowded ? "end" : "middle", name, slant));
    }
    if (onScale) svg.append(text((left + width) / 2, bottom + 36, "middle", groupName));
    values.forEach((value, place) => {
      const level = levels.indexOf(groups[place]);
      const jitter = 0.5 * (((place * 0.618) % 1) - 0.5);
      const fill = GROUP_COLORS[onScale ? 0 : level % GROUP_COLORS.length];
      const point = { cx: x(onScale ? groups[place] : level + jitter), cy: y(value), r: values.length > 60 ? 2.5 : 4, fill };
      svg.append(shape("circle", point, shape("title", {}, `${samples[place]}: ${value}`)));
    });
    return svg;
  }
}
