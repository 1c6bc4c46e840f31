// All layers in one list, the costliest first.
byId("ranks").hidden = !data.costs.length;
if (data.costs.length) {
  const [table, choice, scope] = [byId("ranking"), byId("rank-cost"), byId("rank-scope")];
  const PAGE = 20;
  const isLeaf = (row) => (row.isLayer && row !== root) || !row.children.length;
  const layers = rows.filter((row) => isLeaf(row) && !ancestorsOf(row).some(isLeaf));
  const lines = new Map();
  let most = PAGE;
  data.costs.forEach((heading, cost) => choice.add(new Option(heading, cost, false, cost === data.cost)));
  const head = add(table.tHead, "tr");
  ["Layer", "Type", "Each", "Repeats", "In all", "Share"].forEach((word, at) => add(head, "th", word, at > 1 ? "number" : ""));

  const mark = () => lines.forEach((line, row) => line.setAttribute("aria-selected", row === selection.row));

  function draw() {
    const cost = choice.value;
    const figureOf = (row) => row[scope.value][cost];
    const ranked = layers.filter(figureOf).sort((a, b) => figureOf(b) - figureOf(a));
    table.tBodies[0].replaceChildren();
    lines.clear();
    for (const row of ranked.slice(0, most)) {
      const line = add(table.tBodies[0], "tr");
      addDoubt(add(add(line, "td"), "button", row.path), row);
      add(line, "td", row.texts[1], "type");
      const figures = [row.oneTexts[cost], row.count > 1 ? `×${row.count}` : "", row.allTexts[cost], shareOf(row, cost)];
      figures.forEach((text) => add(line, "td", text, "number"));
      line.onclick = () => select(row);
      lines.set(row, line);
    }
    byId("rank-more").hidden = ranked.length <= most;
    mark();
  }

  choice.onchange = scope.onchange = draw;
  byId("rank-more").onclick = () => draw((most *= 4));
  selectionListeners.push(mark);
  addJump("ranks", "Ranking");
  draw();
}
