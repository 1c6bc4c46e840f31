// All layers in one list, the costliest first. A layer's figures are for all its calls.
byId("ranks").hidden = !data.costs.length;
if (data.costs.length) {
  const [table, choice, scope] = [byId("ranking"), byId("rank-cost"), byId("rank-scope")];
  const PAGE = 20;
  const isLeaf = (row) => (row.isLayer && row !== root) || !row.children.length;
  const leaves = rows.filter((row) => isLeaf(row) && !ancestorsOf(row).some(isLeaf));
  const layers = [...Map.groupBy(leaves, (row) => row.group ?? row)].map(([sums, [row]]) => ({ sums, row }));
  const lines = new Map();
  let most = PAGE;
  addCosts(choice);
  const head = add(table.tHead, "tr");
  const columns = { Layer: "", Type: "type", Each: "each-layer number", Repeats: "repeats number", "In all": "in-all number", Share: "number" };
  const classes = Object.values(columns);
  for (const [word, className] of Object.entries(columns)) add(head, "th", word, className);

  const mark = () => lines.forEach((line, sums) => line.setAttribute("aria-selected", sums === (selection.row.group ?? selection.row)));
  const fit = () => fitColumns(table, ["type", scope.value === "one" ? "in-all" : "each-layer", "repeats"]);

  function draw() {
    const cost = choice.value;
    const figureOf = ({ sums }) => sums[scope.value][cost];
    const ranked = layers.filter(figureOf).sort((a, b) => figureOf(b) - figureOf(a));
    table.tBodies[0].replaceChildren();
    lines.clear();
    for (const { sums, row } of ranked.slice(0, most)) {
      const line = add(table.tBodies[0], "tr");
      const name = add(line, "td");
      addDoubt(add(name, "button", row.path), row);
      if (sums.calls) add(name, "i", ` ${sums.calls} calls`, "muted");
      const texts = [row.texts[1], sums.oneTexts[cost], sums.count > 1 ? `×${sums.count}` : "", sums.allTexts[cost], shareOf(sums, cost)];
      texts.forEach((text, at) => add(line, "td", text, classes[at + 1]));
      line.onclick = () => select(row, { repeats: [] });
      lines.set(sums, line);
    }
    byId("rank-more").hidden = ranked.length <= most;
    mark();
    fit();
  }

  choice.onchange = scope.onchange = draw;
  byId("rank-more").onclick = () => {
    const firstNew = most;
    draw((most *= 4));
    table.tBodies[0].rows[firstNew].querySelector("button").focus();
  };
  new ResizeObserver(fit).observe(byId("flow"));
  selectionListeners.push(mark);
  addJump("ranks", "Ranking");
  draw();
}
