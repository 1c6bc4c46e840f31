// Search, over the modules' real names and types and the names of functions.
{
  const field = byId("search");
  const named = [...modules.values()].filter((module) => module.name);
  const functions = rows.slice(1).filter((row) => !row.isModule).map((row) => ({ name: row.path, row, type: "" }));
  let hits = [];
  let next = 0;
  let wasOpen = null; // each row's state before the search

  // A dotted query is the end of a name, in whole pieces; failing that, its last piece is unfinished.
  function find(query) {
    const nameOf = (item) => `.${item.name.toLowerCase()}`;
    const lastPiece = (name) => name.slice(name.lastIndexOf(".") + 1);
    if (!query.includes(".")) {
      const has = (item) => lastPiece(nameOf(item)).includes(query) || item.type.toLowerCase().includes(query);
      return [...named, ...functions].filter(has);
    }
    const wanted = query.startsWith(".") ? query : `.${query}`;
    const exact = named.filter((item) => nameOf(item) === wanted);
    const whole = exact.length ? exact : named.filter((item) => nameOf(item).endsWith(wanted));
    if (whole.length || /\.\d+$/.test(wanted)) return whole;
    return [...named, ...functions].filter((item) => {
      const name = nameOf(item);
      const at = name.lastIndexOf(wanted);
      return at >= 0 && !name.includes(".", at + wanted.length);
    });
  }

  function filterOf(found) {
    const filter = { kept: new Set(), remarks: new Map(), only: new Map() };
    for (const [row, alike] of Map.groupBy(found, (hit) => hit.row)) {
      filter.remarks.set(row, alike.length > 1 ? `${alike.length} found` : alike[0].repeat ?? "");
      if (alike.length === 1) filter.only.set(row, modules.get(alike[0].name));
      filter.kept.add(row);
      for (const above of ancestorsOf(row)) {
        filter.kept.add(above);
        above.open = true;
      }
    }
    return filter;
  }

  const hitWords = (hit) => [hit.name, hit.repeat].filter(Boolean).join(", ");

  function search() {
    const query = field.value.trim().toLowerCase();
    wasOpen ??= rows.map((row) => row.open);
    rows.forEach((row, at) => (row.open = wasOpen[at]));
    [hits, next] = [query ? find(query) : [], 0];
    tree.filter = query ? filterOf(hits) : null;
    if (!query) wasOpen = null;
    const only = hits.length === 1 ? `: ${hitWords(hits[0])}` : "";
    byId("matches").textContent = query ? `${hits.length} found${only}` : "";
    tree.draw();
  }

  function goToNext({ shiftKey }) {
    if (!hits.length) return;
    const at = (next + (shiftKey ? 2 * hits.length - 2 : 0)) % hits.length;
    next = at + 1;
    select(hits[at].row, { module: modules.get(hits[at].name) });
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
