// The tree. While `filter` is set, it shows only the rows that a search kept.
const tree = { filter: null };
{
  const table = byId("tree");
  const body = table.tBodies[0];
  const columns = [{ heading: "Layer" }, { heading: "Type", name: "type" }, ...data.columns];
  const costOf = (column) => (column.name === "share" ? data.cost : column.cost ?? null);
  let order = null; // the column that siblings are sorted by, and which way
  let visible = [];

  const classOf = (column) => `${column.name ?? ""} ${column.name === "share" || costOf(column) === null ? "" : "number"}`.trim();
  const fit = () => fitColumns(table, data.spare);

  function sorted(siblings) {
    if (!order) return siblings;
    const cost = costOf(columns[order.at]);
    const compare = cost === null
      ? (a, b) => a.texts[order.at].localeCompare(b.texts[order.at], "en", { numeric: true })
      : (a, b) => a.all[cost] - b.all[cost];
    return [...siblings].sort((a, b) => compare(a, b) * order.sign);
  }

  function addLine(parent, texts, level) {
    const line = add(parent, "tr");
    add(add(line, "td"), "span", texts[0]);
    columns.slice(1).forEach((column, at) => add(line, "td", texts[at + 1], classOf(column)));
    line.cells[0].style.paddingLeft = `${2 + 10 * level}px`;
    line.setAttribute("aria-level", level + 1);
    return line;
  }

  tree.draw = () => {
    const hadFocus = body.contains(document.activeElement);
    body.replaceChildren();
    visible = [];
    const pending = [...sorted(root.children)].reverse();
    while (pending.length) {
      const row = pending.pop();
      if (tree.filter && !tree.filter.kept.has(row)) continue;
      visible.push(row);
      const line = (row.line = addLine(body, row.texts, row.level));
      const remark = tree.filter?.remarks.get(row);
      line.title = row.path;
      line.classList.toggle("match", remark !== undefined);
      addDoubt(line.cells[0], row);
      if (remark) add(line.cells[0], "i", ` ${remark}`, "muted");
      line.style.setProperty("--share", `${(100 * row.all[data.cost]) / (root.all[data.cost] || 1)}%`);
      line.onclick = (event) => click(row, event);
      if (row.children.length) line.setAttribute("aria-expanded", Boolean(row.open));
      if (!row.open) continue;
      if (row.each) addLine(body, row.each, row.level + 1).className = "each";
      pending.push(...[...sorted(row.children)].reverse());
    }
    mark(hadFocus);
    fit();
  };

  const current = () => (visible.includes(selection.row) ? selection.row : visible[0]);

  function mark(takeFocus) {
    const stop = current();
    for (const row of visible) {
      row.line.tabIndex = row === stop ? 0 : -1;
      row.line.setAttribute("aria-selected", row === selection.row);
    }
    if (takeFocus) stop?.line.focus({ preventScroll: true });
  }

  // An open row closes by its arrow or a second click, so that selecting it hides nothing.
  function click(row, event) {
    const isOnArrow = event.clientX < row.line.cells[0].firstChild.getBoundingClientRect().left;
    toggle(row, !row.open || !(isOnArrow || row === selection.row), table);
  }

  function toggle(row, open, source) {
    row.open = open;
    if (open) row.children.forEach((child) => tree.filter?.kept.add(child));
    select(row, { place: tree.filter?.only.get(row), source });
    tree.draw();
  }

  function moveTo(row) {
    if (row && row !== root) select(row, { isStep: true });
  }

  tree.reveal = (row, source) => {
    const path = ancestorsOf(row);
    path.forEach((above) => (above.open = true));
    [...path, row].forEach((shown) => tree.filter?.kept.add(shown));
    row === root || visible.includes(row) ? mark(body.contains(document.activeElement)) : tree.draw();
    if (source === table) return;
    // scrollIntoView would move the whole page away from the panel that was clicked.
    const pane = table.parentElement;
    const top = row.line?.offsetTop;
    if (top < pane.scrollTop + 30 || top > pane.scrollTop + pane.clientHeight - 50) {
      pane.scrollTop = top - pane.clientHeight / 2;
    }
  };
  selectionListeners.push(({ row, source }) => tree.reveal(row, source));

  const step = (by) => moveTo(visible[visible.indexOf(current()) + by]);
  onKeys(body, {
    ArrowDown: () => step(1),
    ArrowUp: () => step(-1),
    ArrowRight: () => (current().open ? step(1) : toggle(current(), true)),
    ArrowLeft: () => (current().open && current().children.length ? toggle(current(), false) : moveTo(current().parent)),
    Home: () => moveTo(visible[0]),
    End: () => moveTo(visible.at(-1)),
    Enter: () => toggle(current(), !current().open),
    " ": () => toggle(current(), !current().open),
  });

  const head = add(table.tHead, "tr");
  columns.forEach((column, at) => {
    const cell = add(head, "th", "", classOf(column));
    const firstSign = costOf(column) === null ? 1 : -1;
    cell.title = column.heading;
    add(cell, "button", column.name === "share" ? "Share" : column.heading).onclick = () => {
      if (order?.at !== at) order = { at, sign: firstSign };
      else order = order.sign === firstSign ? { at, sign: -firstSign } : null;
      for (const other of head.cells) other.removeAttribute("aria-sort");
      if (order) cell.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
      tree.draw();
    };
  });
  addLine(table.tFoot, ["Total", "", ...root.texts.slice(2)], 0).onclick = () => select(root);

  function openAll(open) {
    rows.slice(1).forEach((row) => (row.open = open));
    tree.draw();
  }
  byId("expand").onclick = () => openAll(true);
  byId("collapse").onclick = () => openAll(false);
  new ResizeObserver(fit).observe(byId("layers"));
  tree.draw();
}
