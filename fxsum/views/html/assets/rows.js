// The data, and the selection that all panels share. Names only ever become text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const rows = data.rows;
const root = rows[0];
rows.forEach((row, index) => {
  Object.assign(row, { index, children: [], notes: [], places: [], parent: rows[row.parent] ?? null });
  row.level = row.parent ? row.parent.level + 1 : -1;
  row.parent?.children.push(row);
});

// The rows that are calls of the same layers, with their sums.
for (const group of data.groups) {
  group.rows = group.rows.map((index) => rows[index]);
  group.rows.forEach((row) => (row.group = group));
}

// Every module by its name. Its places are the rows that show it, each with the repeat that it is
// of every run around it. A row's own places are those of the modules that it stands for.
const modules = new Map();
for (const [name, build, places] of data.modules) {
  const [type, settings] = data.builds[build];
  const module = { name, type, settings };
  module.places = places.map(([index, repeats, isOwn]) => ({ module, row: rows[index], repeats, isOwn }));
  for (const place of module.places) if (place.isOwn) place.row.places.push(place);
  modules.set(name, module);
}

const rowOf = (name) => modules.get(name)?.places[0].row ?? root;
const repeatWords = ({ repeats }) => repeats.map(([run, at]) => `repeat ${at + 1} of ${rows[run].repeats}`).join(", ");

function ancestorsOf(row) {
  const found = [];
  for (let above = row.parent; above; above = above.parent) found.unshift(above);
  return found;
}

const isWithin = (row, outer) => row === outer || ancestorsOf(row).includes(outer);

for (const [place, message, isInexact] of data.notes) {
  const row = rowOf(place);
  for (const holder of [...ancestorsOf(row), row]) {
    holder.notes.push({ place, message, isInexact });
    holder.isInexact ||= isInexact;
  }
}

// The module that a row shows in the given repeats. With none given, a row of several has none.
function placeIn(row, repeats) {
  if (!repeats.length) return row.places.length === 1 ? row.places[0] : undefined;
  const chosen = new Map(repeats);
  return row.places.find((place) => place.repeats.every(([run, at]) => at === (chosen.get(run) ?? 0)));
}

// `place` is the one module that is meant, and `diagram` the row whose diagram is wanted.
// `repeats` last for as long as the selection stays inside their runs.
// `source` is the panel that was clicked, which must not scroll from under the pointer.
let selection = { row: root, repeats: [] };
const selectionListeners = [];

function select(row, { place, repeats, ...more } = {}) {
  if (row === selection.row && !repeats) place ??= selection.place;
  repeats = place?.repeats ?? repeats ?? selection.repeats.filter(([run]) => isWithin(row, rows[run]));
  selection = { row, place: place ?? placeIn(row, repeats), repeats, ...more };
  tell("");
  selectionListeners.forEach((listener) => listener(selection));
}

function selectModule(name) {
  const place = modules.get(name)?.places[0];
  if (place) select(place.row, { place });
}

function tell(words) {
  byId("notice").textContent = words;
  if (words) byId("notice").scrollIntoView({ block: "nearest" });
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

function costInFull(row, cost, calls = "") {
  const words = costWords(row, cost);
  return `${words}${calls}${words === row.allTexts[cost] ? "" : `, ${row.allTexts[cost]} in all`} (${shareOf(row, cost)})`;
}

function addCosts(choice) {
  data.costs.forEach(({ heading, isWhole }, cost) => {
    const whose = data.devices ? (isWhole ? ", whole model" : ", one device") : "";
    choice.add(new Option(heading + whose, cost, false, cost === data.cost));
  });
}

// Hides a table's `spare` columns, in their order, until none is cut off at the edge of its pane.
function fitColumns(table, spare) {
  const pane = table.parentElement;
  table.dataset.hidden = "";
  for (const name of spare) if (pane.scrollWidth > pane.clientWidth) table.dataset.hidden += ` ${name}`;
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

function goTo(section, focused) {
  byId(section).scrollIntoView({ block: "nearest" });
  focused.focus({ preventScroll: true });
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
