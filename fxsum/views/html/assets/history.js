// The address holds the selection: "#blocks.3.attn", with a slash after it if it is open.
function linkTo({ row, module, diagram: opened }) {
  const first = module ?? [...modules.values()].find((candidate) => candidate.row === row);
  const name = first && (module || row.isModule) ? encodeURIComponent(first.name) : `@${row.index}`;
  return row === root ? "#" : `#${name}${opened === row ? "/" : ""}`;
}

{
  function restore() {
    const [name, slash] = location.hash.slice(1).split("/");
    // URLSearchParams decodes a mistyped address without throwing.
    const module = modules.get(new URLSearchParams(`name=${name}`).get("name"));
    const row = (name.startsWith("@") ? rows[Number(name.slice(1))] : module?.row) ?? root;
    const opened = slash !== undefined && row.drawing !== null ? row : undefined;
    select(row, { module: module?.name ? module : undefined, diagram: rows[history.state?.diagram] ?? opened, isStep: true });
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
