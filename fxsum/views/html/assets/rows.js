// The data, and the selection that all panels share. Names only ever become text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const rows = data.rows;
const root = rows[0];
rows.forEach((row, index) => {
  Object.assign(row, { index, children: [], notes: [], parent: rows[row.parent] ?? null });
  row.level = row.parent ? row.parent.level + 1 : -1;
  row.parent?.children.push(row);
});

// Every module by its name. A run's rows stand for all its repeats, so modules share rows.
const modules = new Map(
  data.modules.map(([name, index, repeat, type]) => [name, { name, row: rows[index], repeat, type }]),
);

function ancestorsOf(row) {
  const found = [];
  for (let above = row.parent; above; above = above.parent) found.unshift(above);
  return found;
}

const isWithin = (row, outer) => row === outer || ancestorsOf(row).includes(outer);

for (const [place, message, isInexact] of data.notes) {
  const row = modules.get(place)?.row ?? root;
  for (const holder of [...ancestorsOf(row), row]) {
    holder.notes.push({ place, message, isInexact });
    holder.isInexact ||= isInexact;
  }
}

// `module` is the one repeat that was asked for, and `diagram` the row whose diagram is wanted.
let selection = { row: root };
const selectionListeners = [];

function select(row, more = {}) {
  selection = { row, ...more };
  selectionListeners.forEach((listener) => listener(selection));
}

function selectModule(name) {
  const module = modules.get(name);
  if (module) select(module.row, { module });
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function addDoubt(parent, row) {
  if (row.isInexact) add(parent, "i", " ⚠", "doubt").title = "Not exact: select it for the notes";
}

function addKey(parent, fill, words) {
  const entry = add(parent, "span");
  add(entry, "i").style.background = fill;
  entry.append(words);
}

function shareOf(row, cost) {
  const percent = (100 * row.all[cost]) / root.all[cost];
  return percent && percent < 0.05 ? "<0.1%" : `${percent.toFixed(1)}%`;
}

// "×5, 116 M each". Repeats that share their weights count those once.
function costWords(row, cost) {
  const isRepeated = row.count > 1 && row.all[cost] !== row.one[cost];
  return isRepeated ? `×${row.count}, ${row.oneTexts[cost]} each` : row.allTexts[cost];
}

function costInFull(row, cost) {
  const words = costWords(row, cost);
  return `${words}${words === row.allTexts[cost] ? "" : `, ${row.allTexts[cost]} in all`} (${shareOf(row, cost)})`;
}

// Runs the action that `actions` has for a key, in place of the browser's own.
function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key](event);
  });
}

function addJump(section, words) {
  add(byId("jumps"), "button", words).onclick = () => {
    byId(section).scrollIntoView();
    byId(section).querySelector("[tabindex], select").focus({ preventScroll: true });
  };
}

byId("theme").onclick = () => {
  const chosen = document.documentElement.dataset.theme;
  const isDark = chosen ? chosen === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.dataset.theme = isDark ? "light" : "dark";
};
