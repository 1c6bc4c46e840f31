// The cost map, an icicle of the tree.
byId("costs").hidden = !data.costs.length;
if (data.costs.length) {
  const [map, choice] = [byId("map"), byId("cost")];
  const LEVELS = 7;
  const LEVEL_HEIGHT = 26;
  const NARROWEST = 0.15; // percent
  let top = root;
  addCosts(choice);
  const costOf = (row) => row.all[choice.value];
  const costly = (siblings) => siblings.filter(costOf);
  const reading = (row) => `${row.path}${row.parent ? ` ${row.texts[1]}` : ""}: ${costInFull(row, choice.value)}`;
  const read = (row) => (byId("cost-reading").textContent = reading(row));

  function draw() {
    if (!costOf(top) || !isWithin(selection.row, top)) top = root;
    map.replaceChildren();
    const families = new Map();
    const labels = [];
    let levels = 0;
    const pending = [[top, 0, 0]];
    while (pending.length) {
      let [row, left, level] = pending.pop();
      const width = (100 * costOf(row)) / costOf(top);
      if (width < NARROWEST || level === LEVELS) continue;
      levels = Math.max(levels, level + 1);
      families.set(...row.family);
      const words = `${row.isInexact ? "⚠ " : ""}${row.texts[0]}  ${costWords(row, choice.value)}`;
      const cell = add(map, "div", width > 2 ? words : "", row === selection.row ? "selected" : "");
      Object.assign(cell.style, { left: `${left}%`, width: `${width}%`, top: `${level * LEVEL_HEIGHT}px`, background: row.family[1] });
      cell.title = reading(row);
      labels.push([cell, row.texts[0]]);
      cell.onclick = () => zoom(row);
      cell.onpointerenter = () => read(row);
      for (const child of row.children) {
        pending.push([child, left, level + 1]);
        left += (100 * costOf(child)) / costOf(top);
      }
    }
    // A figure that would lose its unit is left out.
    for (const [cell, name] of labels.filter(([cell]) => cell.textContent && cell.scrollWidth > cell.clientWidth)) cell.textContent = name;
    map.style.height = `${levels * LEVEL_HEIGHT}px`;
    byId("cost-key").replaceChildren();
    families.forEach((fill, name) => addKey(byId("cost-key"), fill, name));
    read(selection.row);
  }

  function zoom(row) {
    if (row === top) top = row.parent ?? root;
    else if (row.children.length) top = row;
    select(row);
  }

  const move = (row) => row && select(row, { isStep: true });
  const beside = (by) => {
    const siblings = costly(selection.row.parent?.children ?? []);
    move(siblings[siblings.indexOf(selection.row) + by]);
  };
  onKeys(map, {
    ArrowLeft: () => beside(-1),
    ArrowRight: () => beside(1),
    ArrowDown: () => move(costly(selection.row.children)[0]),
    ArrowUp: () => move(selection.row.parent),
    Enter: () => zoom(selection.row),
  });
  map.onpointerleave = () => read(selection.row);
  choice.onchange = draw;
  selectionListeners.push(draw);
  new ResizeObserver(() => map.clientWidth && draw()).observe(byId("flow"));
  addJump("costs", "Cost map");
}
