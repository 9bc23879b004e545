// Starts the page. Until it has, the page shows each table's first rows.

function startFigures() {
  for (const figure of document.querySelectorAll("figure")) {
    const image = figure.querySelector("img");
    Object.assign(figure.querySelector("a.save"), { href: image.src, hidden: false });
    // On a phone a wide figure scrolls sideways, since its text would be too small to read if it shrank to fit.
    image.decode().then(() => image.style.setProperty("--legible", `${0.55 * image.naturalWidth}px`));
  }
}

// The filters are kept in the browser's history, so that Back and Reload return to the same rows.
async function startTables() {
  const tables = new Map();
  for (const box of document.querySelectorAll(".table")) {
    tables.set(box.id, new Table(box, await unpack(box.querySelector("script"))));
  }
  for (const [id, table] of tables) {
    if (history.state?.[id]) table.state = history.state[id];
    table.update();
  }
  const remember = () => history.replaceState(Object.fromEntries([...tables].map(([id, table]) => [id, table.state])), "");
  addEventListener("tablechange", remember);
  addEventListener("hashchange", remember);
  addEventListener("beforeprint", () => tables.forEach((table) => table.draw(Math.max(table.limit, PRINTED_ROWS))));
  addEventListener("afterprint", () => tables.forEach((table) => table.draw(table.limit)));
  return tables;
}

async function startGeneView(box, tables) {
  const values = box.querySelector("script");
  const view = new GeneView(box, tables, values && (await unpack(values)));
  view.followAddress();
  addEventListener("hashchange", () => view.followAddress());
  // A link to the gene that the address already names changes nothing, so the browser would not scroll.
  addEventListener("click", ({ target }) => location.hash && target.closest("a")?.hash === location.hash && view.followAddress());
}

(async () => {
  startFigures();
  const tables = await startTables();
  const box = document.getElementById("gene-view");
  if (box) await startGeneView(box, tables);
  document.body.dataset.ready = "";
})();
