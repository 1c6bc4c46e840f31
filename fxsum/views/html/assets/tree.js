// The data, the selection that all panels share, and the tree. Names only ever become text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const rows = data.rows;
const root = rows[0];
rows.forEach((row, index) => {
  Object.assign(row, { index, children: [], parent: rows[row.parent] ?? null });
  row.level = row.parent ? row.parent.level + 1 : -1;
  row.parent?.children.push(row);
  row.words = [...row.texts.slice(0, 2), ...row.names].join("\n").toLowerCase();
});

let selected = root;
const selectionListeners = [];

function select(row) {
  selected = row;
  selectionListeners.forEach((listener) => listener(row));
}

function ancestorsOf(row) {
  const found = [];
  for (let above = row.parent; above; above = above.parent) found.unshift(above);
  return found;
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

// Runs the action that `actions` has for a key, in place of the browser's own.
function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

byId("theme").onclick = () => {
  const chosen = document.documentElement.dataset.theme;
  const isDark = chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.dataset.theme = isDark ? "light" : "dark";
};

{
  const table = byId("tree");
  const body = table.tBodies[0];
  const columns = [{ heading: "Layer" }, { heading: "Type" }, ...data.columns];
  const figureOf = (column) => (column.name === "share" ? data.cost : column.figure ?? null);
  const classOf = (column) => (column.name === "share" ? "share" : figureOf(column) === null ? "" : "number");
  let order = null; // the column that siblings are sorted by, and which way
  let matches = null; // while searching: the rows that match
  let kept = null; // and those with their ancestors
  let visible = [];

  function sorted(siblings) {
    if (!order) return siblings;
    const figure = figureOf(columns[order.at]);
    const compare = figure === null
      ? (a, b) => a.texts[order.at].localeCompare(b.texts[order.at], "en", { numeric: true })
      : (a, b) => a.all[figure] - b.all[figure];
    return [...siblings].sort((a, b) => compare(a, b) * order.sign);
  }

  function addLine(parent, texts, level) {
    const line = add(parent, "tr");
    columns.forEach((column, at) => add(line, "td", texts[at], classOf(column)));
    line.cells[0].style.paddingLeft = `${4 + 14 * level}px`;
    line.setAttribute("aria-level", level + 1);
    return line;
  }

  function draw() {
    const hadFocus = body.contains(document.activeElement);
    body.replaceChildren();
    visible = [];
    const pending = [...sorted(root.children)].reverse();
    while (pending.length) {
      const row = pending.pop();
      if (kept && !kept.has(row)) continue;
      visible.push(row);
      const line = (row.line = addLine(body, row.texts, row.level));
      line.title = row.names[0];
      line.classList.toggle("match", Boolean(matches?.has(row)));
      line.style.setProperty("--share", `${(100 * row.all[data.cost]) / (root.all[data.cost] || 1)}%`);
      line.onclick = () => toggle(row, !row.open);
      if (row.children.length) line.setAttribute("aria-expanded", Boolean(row.open));
      if (!row.open) continue;
      if (row.each) addLine(body, row.each, row.level + 1).className = "each";
      pending.push(...[...sorted(row.children)].reverse());
    }
    mark(hadFocus);
  }

  const current = () => (visible.includes(selected) ? selected : visible[0]);

  function mark(takeFocus) {
    const stop = current();
    for (const row of visible) {
      row.line.tabIndex = row === stop ? 0 : -1;
      row.line.setAttribute("aria-selected", row === selected);
    }
    if (takeFocus) stop?.line.focus();
  }

  function toggle(row, open) {
    row.open = open;
    if (open && kept) row.children.forEach((child) => kept.add(child));
    select(row);
    draw();
  }

  function moveTo(row) {
    if (row && row !== root) select(row);
  }

  selectionListeners.push((row) => {
    const closed = ancestorsOf(row).filter((above) => !above.open);
    closed.forEach((above) => (above.open = true));
    closed.length ? draw() : mark(body.contains(document.activeElement));
    if (!visible.includes(row)) return;
    // scrollIntoView would move the whole page away from the panel that was clicked.
    const pane = table.parentElement;
    const top = row.line.offsetTop;
    if (top < pane.scrollTop + 30 || top > pane.scrollTop + pane.clientHeight - 50) {
      pane.scrollTop = top - pane.clientHeight / 2;
    }
  });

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
    const firstSign = figureOf(column) === null ? 1 : -1;
    add(cell, "button", column.heading).onclick = () => {
      if (order?.at !== at) order = { at, sign: firstSign };
      else order = order.sign === firstSign ? { at, sign: -firstSign } : null;
      for (const other of head.cells) other.removeAttribute("aria-sort");
      if (order) cell.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
      draw();
    };
  });
  addLine(table.tFoot, ["Total", "", ...root.texts.slice(2)], 0);

  // A run lists only its first repeat, so a name from a later repeat matches the first.
  function search(query) {
    const found = rows.slice(1).filter((row) => row.words.includes(query));
    const unnumbered = (text) => text.replace(/\d+/g, "#");
    const isRepeated = (row) => ancestorsOf(row).some((above) => above.each);
    return found.length || !query.includes(".")
      ? found
      : rows.filter((row) => unnumbered(row.words).includes(unnumbered(query)) && isRepeated(row));
  }

  byId("search").oninput = (event) => {
    const query = event.target.value.trim().toLowerCase();
    matches = query ? new Set(search(query)) : null;
    kept = matches && new Set(matches);
    for (const row of matches ?? []) {
      for (const above of ancestorsOf(row)) {
        kept.add(above);
        above.open = true;
      }
    }
    byId("matches").textContent = matches ? `${matches.size} found` : "";
    draw();
  };
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });

  function openAll(open) {
    rows.slice(1).forEach((row) => (row.open = open));
    draw();
  }
  byId("expand").onclick = () => openAll(true);
  byId("collapse").onclick = () => openAll(false);
  draw();
}
