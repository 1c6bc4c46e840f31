// The diagram: zoom, pan, and going into a module.
{
  const canvas = byId("canvas");
  const templateOf = (row) => byId(`diagram-${row.index}`);
  let shown, svg, elements, scale;

  function zoomTo(wanted, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
    const { width, height } = svg.viewBox.baseVal;
    const before = scale;
    scale = Math.min(Math.max(wanted, 0.05), 6);
    const [left, top] = [canvas.scrollLeft + x, canvas.scrollTop + y];
    svg.style.width = `${width * scale}px`;
    svg.style.height = `${height * scale}px`;
    canvas.scrollTo((left * scale) / before - x, (top * scale) / before - y);
  }

  const scaleToFitWidth = () => Math.min((canvas.clientWidth - 20) / svg.viewBox.baseVal.width, 1.2);
  const fit = () => zoomTo(Math.min(scaleToFitWidth(), (canvas.clientHeight - 4) / svg.viewBox.baseVal.height));

  function show(row) {
    const hadFocus = byId("flow").contains(document.activeElement);
    const template = templateOf(row);
    shown = row;
    canvas.replaceChildren(template.content.cloneNode(true));
    svg = canvas.querySelector("svg");
    elements = new Map();
    for (const [id, index] of Object.entries(JSON.parse(template.dataset.rows))) {
      link(svg.getElementById(id), rows[index]);
    }
    // The legend's text is on swatches, which are light in both themes.
    for (const word of svg.querySelectorAll(".graph > polygon:not(:first-of-type) + text")) {
      word.style.fill = "#1f2328";
    }
    scale = 1;
    zoomTo(Math.max(scaleToFitWidth(), 0.45));
    canvas.scrollTo((canvas.scrollWidth - canvas.clientWidth) / 2, 0);
    byId("crumbs").replaceChildren();
    for (const above of [...ancestorsOf(row), row].filter(templateOf)) {
      add(byId("crumbs"), "button", above.texts[0]).onclick = () => enter(above);
    }
    if (hadFocus) canvas.focus({ preventScroll: true });
  }

  function enter(row) {
    if (templateOf(row)) show(row);
    select(row);
  }

  function link(element, row) {
    if (!element) return;
    elements.set(row, element);
    element.addEventListener("click", () => hasDragged || enter(row));
    if (!templateOf(row)) return;
    element.setAttribute("role", "button");
    element.setAttribute("tabindex", "0");
    element.setAttribute("aria-label", `Go into ${row.texts[0]}`);
    onKeys(element, { Enter: () => enter(row), " ": () => enter(row) });
  }

  selectionListeners.push((row) => {
    if (row !== shown && !elements.has(row)) {
      const home = ancestorsOf(row).findLast(templateOf) ?? root;
      if (home !== shown) show(home);
    }
    elements.forEach((element, its) => element.classList.toggle("selected", its === row));
    const box = elements.get(row)?.getBoundingClientRect();
    const pane = canvas.getBoundingClientRect();
    if (box && (box.top < pane.top || box.top > pane.bottom - 40)) canvas.scrollTop += box.top - pane.top - 60;
  });

  let hasDragged = false;
  let travelled = 0;
  canvas.onpointerdown = () => ([hasDragged, travelled] = [false, 0]);
  canvas.onpointermove = (event) => {
    if (event.buttons !== 1 || event.pointerType !== "mouse") return;
    travelled += Math.abs(event.movementX) + Math.abs(event.movementY);
    hasDragged = travelled > 4;
    canvas.scrollBy(-event.movementX, -event.movementY);
  };
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const pane = canvas.getBoundingClientRect();
    zoomTo(scale * Math.exp(-event.deltaY / 400), event.clientX - pane.left, event.clientY - pane.top);
  }, { passive: false });

  const zoomIn = (byId("zoom-in").onclick = () => zoomTo(scale * 1.25));
  const zoomOut = (byId("zoom-out").onclick = () => zoomTo(scale / 1.25));
  const goUp = () => enter(ancestorsOf(shown).findLast(templateOf) ?? root);
  byId("zoom-fit").onclick = fit;
  onKeys(canvas, { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: fit, Escape: goUp, Backspace: goUp });
  show(root);
}
