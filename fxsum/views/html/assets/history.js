// The address holds the selection: "#blocks.3.attn", with a slash after it if it is open.
// Where a name fits several rows, as with a module's second call, "@" and the row's number follow.
{
  const byPath = new Map([...rows].reverse().map((row) => [row.path, row]));

  function addressOf({ row, place, repeats }) {
    if (place) return encodeURIComponent(place.module.name) + (place === place.module.places[0] ? "" : `@${row.index}`);
    const around = repeats.length && ancestorsOf(row).map((above) => placeIn(above, repeats)).findLast((found) => found?.repeats.length);
    if (around) return `${encodeURIComponent(around.module.name)}@${row.index}`;
    return byPath.get(row.path) === row && !modules.has(row.path) ? encodeURIComponent(row.path) : `@${row.index}`;
  }

  const linkTo = (chosen) => (chosen.row === root ? "#" : `#${addressOf(chosen)}${diagram.shown === chosen.row ? "/" : ""}`);

  // A name's end will do, if only one name ends so.
  function inFull(name) {
    if (!name || modules.has(name) || byPath.has(name)) return name;
    const names = [...new Set([...modules.keys(), ...byPath.keys()])].filter((other) => other.endsWith(`.${name}`));
    return names.length === 1 ? names[0] : name;
  }

  function targetOf(name, number) {
    const places = name ? modules.get(name)?.places : [];
    if (number === undefined) return name ? { row: places?.[0].row ?? byPath.get(name), place: places?.[0] } : { row: root };
    const row = /^\d+$/.test(number) ? rows[Number(number)] : undefined;
    const around = row && places?.find((place) => isWithin(row, place.row));
    if (name && !around) return {};
    return around && around.row === row ? { row, place: around } : { row, repeats: around?.repeats };
  }

  function restore() {
    const [address, slash] = location.hash.slice(1).split("/");
    // URLSearchParams decodes a mistyped address without throwing.
    const [name, number] = address.split("@").map((piece) => new URLSearchParams(`name=${piece.replaceAll("&", "%26")}`).get("name"));
    const { row, place, repeats = [] } = targetOf(inFull(name), number);
    const opened = row && slash !== undefined && row.drawing !== null ? row : undefined;
    select(row ?? root, { place, repeats, diagram: rows[history.state?.diagram] ?? opened, isStep: true });
    if (!row) tell(`The link names no single part of this model: ${name}${number === undefined ? "" : `@${number}`}`);
  }

  // A step with the arrow keys replaces the entry, so that Back does not go through each.
  selectionListeners.push((chosen) => {
    const link = linkTo(chosen);
    const isSame = link === (location.hash || "#") && history.state?.diagram === diagram.shown.index;
    history[chosen.isStep || isSame ? "replaceState" : "pushState"]({ diagram: diagram.shown.index }, "", link);
  });
  addEventListener("popstate", restore);
  restore();
}
