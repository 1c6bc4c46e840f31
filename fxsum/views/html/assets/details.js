// The panel: the totals of the model, or all that is known of the selected part.
{
  const panel = byId("details");
  const MOST_NOTES = 12;

  function addFact(list, label, text, className = "") {
    add(list, "b", label, className);
    add(list, "span", text);
  }

  selectionListeners.push(({ row, module }) => {
    byId("totals").hidden = row !== root;
    panel.hidden = row === root;
    panel.replaceChildren();
    if (row === root) return;
    // A module that has no row of its own, such as a list, is shown as the row around it.
    const isOwn = module && (module.repeat || module.name === row.path) && row.texts[1].startsWith(module.type);
    const top = add(panel, "div", "", "tools");
    addDoubt(add(top, "h2", isOwn ? module.name : row.path), row);
    if (row.drawing !== null) add(top, "button", "Open").onclick = () => select(row, { module, diagram: row });
    add(top, "a", "Link").href = linkTo(selection);
    add(top, "button", "Totals").onclick = () => select(root, { diagram: diagram.shown });
    add(panel, "div", isOwn ? [module.type, module.repeat].filter(Boolean).join(", ") : row.texts[1], "muted");
    const list = add(panel, "div", "", "fxsum-facts");
    for (const { place, message, isInexact } of row.notes.slice(0, MOST_NOTES)) {
      addFact(list, isInexact ? "Inexact" : "Note", `${place}: ${message}`, isInexact ? "doubt" : "");
    }
    if (row.notes.length > MOST_NOTES) addFact(list, "", `and ${row.notes.length - MOST_NOTES} more, under Totals`);
    for (const [label, text] of row.details) addFact(list, label, text);
    data.costs.forEach((heading, cost) => row.all[cost] && addFact(list, heading, costInFull(row, cost)));
  });
}
