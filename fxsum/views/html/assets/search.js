// Search, over the modules' real names and types, and else over the names that the page prints.
{
  const field = byId("search");
  const named = [...modules.values()].filter((module) => module.name);
  const printed = rows.slice(1).map((row) => ({ name: row.path, type: row.texts[1], places: [{ row, repeats: [] }] }));
  const functions = printed.filter(({ places }) => !places[0].row.isModule).map((item) => ({ ...item, type: "" }));
  let hits = [];
  let next = 0;
  let wasOpen = null; // each row's state before the search

  const nameOf = (item) => `.${item.name.toLowerCase()}`;

  function withWord(items, query) {
    const lastPiece = (name) => name.slice(name.lastIndexOf(".") + 1);
    return items.filter((item) => lastPiece(nameOf(item)).includes(query) || item.type.toLowerCase().includes(query));
  }

  function withEnd(items, end) {
    const exact = items.filter((item) => nameOf(item) === end);
    return exact.length ? exact : items.filter((item) => nameOf(item).endsWith(end));
  }

  function withUnfinishedEnd(items, end) {
    return /\.\d+$/.test(end) ? [] : items.filter((item) => {
      const name = nameOf(item);
      const at = name.lastIndexOf(end);
      return at >= 0 && !name.includes(".", at + end.length);
    });
  }

  // A dotted query is the end of a name, in whole pieces; failing that, its last piece is unfinished.
  function find(query) {
    const end = query.startsWith(".") ? query : `.${query}`;
    const attempts = query.includes(".")
      ? [withEnd(named, end), withEnd(printed, end), withUnfinishedEnd([...named, ...functions], end), withUnfinishedEnd(printed, end)]
      : [withWord([...named, ...functions], query), withWord(printed, query)];
    return attempts.find((found) => found.length) ?? [];
  }

  function filterOf(places) {
    const filter = { kept: new Set(), remarks: new Map(), only: new Map() };
    for (const [row, alike] of Map.groupBy(places, (place) => place.row)) {
      filter.remarks.set(row, alike.length > 1 ? `${alike.length} found` : repeatWords(alike[0]));
      if (alike.length === 1 && alike[0].module) filter.only.set(row, alike[0]);
      filter.kept.add(row);
      for (const above of ancestorsOf(row)) {
        filter.kept.add(above);
        above.open = true;
      }
    }
    return filter;
  }

  function hitWords({ name, places: [place] }) {
    const group = place.isOwn !== false && place.row.group;
    const cost = data.costs[data.cost]?.heading;
    const calls = group ? [`${group.calls} calls`, cost && group.one[data.cost] && `${group.oneTexts[data.cost]} ${cost}`] : [];
    return [name, repeatWords(place), ...calls].filter(Boolean).join(", ");
  }

  // The calls of a printed name are one hit, as those of a module are.
  function merged(items) {
    const groups = Map.groupBy(items, (item) => (item.places[0].module ? item : item.places[0].row.group ?? item));
    return [...groups.values()].map((alike) => ({ name: alike[0].name, places: alike.flatMap((item) => item.places) }));
  }

  function search() {
    const query = field.value.trim().toLowerCase();
    wasOpen ??= rows.map((row) => row.open);
    rows.forEach((row, at) => (row.open = wasOpen[at]));
    // A pasted name may end in its count, as in "layers.0-31 ×32".
    [hits, next] = [query ? merged(find(query.replace(/(?<=\S)\s+×\d+$/, ""))) : [], 0];
    tree.filter = query ? filterOf(hits.flatMap((hit) => hit.places)) : null;
    if (!query) wasOpen = null;
    const only = hits.length === 1 ? `: ${hitWords(hits[0])}` : "";
    byId("matches").textContent = query ? `${hits.length} found${only}` : "";
    tree.draw();
  }

  function goToNext({ shiftKey }) {
    if (!hits.length) return;
    const at = (next + (shiftKey ? 2 * hits.length - 2 : 0)) % hits.length;
    const [place] = hits[at].places;
    next = at + 1;
    select(place.row, { place: place.module && place, repeats: [] });
    byId("matches").textContent = `${at + 1} of ${hits.length}: ${hitWords(hits[at])}`;
  }

  field.oninput = search;
  onKeys(field, { Enter: goToNext, Escape: () => search((field.value = "")) });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === field) return;
    event.preventDefault();
    field.focus();
  });
}
