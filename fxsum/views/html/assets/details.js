// The panel: the totals of the model, or all that is known of the selected part.
{
  const panel = byId("details");
  const MOST_NOTES = 12;
  const MOST_CHOICES = 1000;

  function addFact(list, label, text, className = "") {
    add(list, "b", label, className);
    add(list, "span", text);
  }

  function addChoice(parent, label, options, current, choose) {
    const choice = add(parent, "select");
    choice.ariaLabel = label;
    options.forEach((words, at) => choice.add(new Option(words, at, false, at === current)));
    choice.onchange = () => choose(choice.selectedIndex);
  }

  // A row of several modules lists the arguments of all, with "…" for a value that varies.
  function argumentsOf(places) {
    const lists = [...new Set(places.map(({ module }) => module.settings))].map((text) => text.split(/, (?=\w+=)/));
    const common = (setting) => (lists.every((list) => list.includes(setting)) ? setting : `${setting.split("=")[0]}=…`);
    return (lists[0] ?? []).filter(Boolean).map(common).join(", ");
  }

  function costOf(row, cost) {
    const { group } = row;
    if (!group || group.rows.length === 1) return costInFull(row, cost);
    if (data.costs[cost].isOfWeights) return costInFull(group, cost);
    return `${costInFull(group, cost, ` in ${group.calls} calls`)}, ${row.oneTexts[cost]} in this one`;
  }

  async function copyLink({ target }) {
    try {
      await navigator.clipboard.writeText(location.href);
      target.textContent = "Copied";
    } catch {
      tell("The browser did not allow a copy. The link is in the address bar.");
    }
  }

  function addTools(row, name) {
    const top = add(panel, "div", "", "tools bar");
    addDoubt(add(top, "h2", name), row);
    add(top, "button", "Details", "on-phone").onclick = () => goTo("panel", byId("panel"));
    if (row.drawing !== null) {
      add(top, "button", "Open").onclick = () => {
        select(row, { diagram: row });
        goTo("flow", byId("canvas"));
      };
    }
    add(top, "button", "Copy link").onclick = copyLink;
    add(top, "button", "Totals").onclick = () => {
      select(root, { diagram: diagram.shown });
      goTo("panel", byId("panel"));
    };
  }

  function addChoices(line, row, place) {
    const { places, group } = row;
    if (places.length > 1 && places.length <= MOST_CHOICES) {
      const options = [`all ${places.length}`, ...places.map(repeatWords)];
      addChoice(line, "Repeat", options, places.indexOf(place) + 1, (at) => select(row, { place: places[at - 1], repeats: [] }));
    } else if (place?.repeats.length) line.append(repeatWords(place));
    if (!group || group.rows.length === 1) return;
    let last = 0;
    const options = group.rows.map(({ count }) => {
      const first = last + 1;
      last += Math.round(count / group.count);
      return `${first < last ? `calls ${first}-` : "call "}${last} of ${group.calls}`;
    });
    addChoice(line, "Call", options, group.rows.indexOf(row), (at) => {
      const other = group.rows[at];
      select(other, { place: other.places.find(({ module }) => module === place?.module) });
    });
  }

  function addFacts(row, place) {
    const list = add(panel, "div", "", "fxsum-facts");
    for (const note of row.notes.slice(0, MOST_NOTES)) {
      addFact(list, note.isInexact ? "Inexact" : "Note", `${note.place}: ${note.message}`, note.isInexact ? "doubt" : "");
    }
    if (row.notes.length > MOST_NOTES) addFact(list, "", `and ${row.notes.length - MOST_NOTES} more, under Totals`);
    const costs = data.costs.map(({ heading, isWhole }, cost) => [heading, (row.group ?? row).all[cost] && costOf(row, cost), isWhole]);
    const facts = [["Arguments", argumentsOf(place ? [place] : row.places), false], ...row.details, ...costs].filter(([, text]) => text);
    const sections = data.devices ? [["Whole model", true], [`On one of ${data.devices} devices`, false]] : [[]];
    for (const [heading, isWhole] of sections) {
      const own = facts.filter((fact) => !heading || fact[2] === isWhole);
      if (heading && own.length) add(list, "h3", heading);
      for (const [label, text] of own) addFact(list, label, text);
    }
  }

  selectionListeners.push(({ row, place: asked }) => {
    const focused = panel.contains(document.activeElement) && document.activeElement.ariaLabel;
    byId("totals").hidden = row !== root;
    panel.hidden = row === root;
    panel.replaceChildren();
    if (row === root) return;
    // A module that has no row of its own, such as a list, is shown as the row around it.
    const place = asked?.isOwn ? asked : undefined;
    addTools(row, place?.module.name ?? row.path);
    const line = add(panel, "div", "", "tools muted");
    add(line, "span", place?.repeats.length ? place.module.type : row.texts[1]);
    addChoices(line, row, place);
    addFacts(row, place);
    [...panel.querySelectorAll("select")].find((choice) => choice.ariaLabel === focused)?.focus();
  });
}
