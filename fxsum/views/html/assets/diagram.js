// The diagram: zoom, pan, the selection with its neighbours, and going into a module.
const diagram = { shown: null };
{
  const canvas = byId("canvas");
  const [SMALLEST_START, LARGEST_START] = [1.15, 1.4]; // the smallest text is 10 units high
  const SMALLEST_ON_A_PHONE = 0.7; // which is held close, and would cut most boxes off
  const hasDiagram = (row) => row.drawing !== null;
  let svg, elements, scale;
  let travelled = 0; // by the pointer since it went down; a drag is no click

  function zoomTo(wanted, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
    const { width, height } = svg.viewBox.baseVal;
    const before = scale;
    scale = Math.min(Math.max(wanted, 0.05), 6);
    const [left, top] = [canvas.scrollLeft + x, canvas.scrollTop + y];
    svg.style.width = `${width * scale}px`;
    svg.style.height = `${height * scale}px`;
    canvas.scrollTo((left * scale) / before - x, (top * scale) / before - y);
  }

  const scaleToFitWidth = () => Math.min((canvas.clientWidth - 20) / svg.viewBox.baseVal.width, LARGEST_START);
  const fit = () => zoomTo(Math.min(scaleToFitWidth(), (canvas.clientHeight - 4) / svg.viewBox.baseVal.height));

  function bringIntoView(element) {
    const [box, pane] = [element.getBoundingClientRect(), canvas.getBoundingClientRect()];
    const shift = (start, end, size, room) =>
      box[start] >= pane[start] && box[end] <= pane[start] + room ? 0 : box[start] - pane[start] - Math.max((room - size) / 2, 12);
    canvas.scrollBy(shift("left", "right", box.width, canvas.clientWidth), shift("top", "bottom", box.height, canvas.clientHeight));
  }

  function show(row) {
    const hadFocus = byId("flow").contains(document.activeElement);
    const template = byId(`diagram-${row.drawing}`);
    diagram.shown = row;
    canvas.replaceChildren(template.content.cloneNode(true));
    svg = canvas.querySelector("svg");
    elements = new Map();
    for (const [id, distances] of Object.entries(JSON.parse(template.dataset.rows))) {
      link(svg.getElementById(id), distances.map((distance) => rows[row.index + distance]));
    }
    // The legend's text is on swatches, which are light in both themes.
    for (const word of svg.querySelectorAll(".graph > polygon:not(:first-of-type) + text")) {
      word.style.fill = "#1f2328";
    }
    scale = 1;
    zoomTo(Math.max(scaleToFitWidth(), canvas.clientWidth < 450 ? SMALLEST_ON_A_PHONE : SMALLEST_START));
    const [first, pane] = [svg.getElementById("n0") ?? svg, canvas].map((element) => element.getBoundingClientRect());
    canvas.scrollBy(first.x + first.width / 2 - pane.x - pane.width / 2, first.y - pane.y - 40);
    byId("crumbs").replaceChildren();
    for (const above of [...ancestorsOf(row), row].filter(hasDiagram)) {
      add(byId("crumbs"), "button", above.texts[0]).onclick = () => select(above, { diagram: above });
    }
    if (hadFocus) canvas.focus({ preventScroll: true });
  }

  // A box may hold several rows, as a convolution with its norm does. Clicks go through them.
  function link(element, held) {
    if (!element || !held.length) return;
    held.forEach((row) => elements.set(row, element));
    const [first] = held;
    const choose = () => select(held[(held.indexOf(selection.row) + 1) % held.length], { source: canvas });
    const open = () => (hasDiagram(first) ? select(first, { diagram: first }) : choose());
    element.addEventListener("click", () => travelled > 4 || (selection.row === first ? open() : choose()));
    element.setAttribute("role", "button");
    element.setAttribute("tabindex", "0");
    element.setAttribute("aria-label", `${hasDiagram(first) ? "Go into" : "Select"} ${first.texts[0]}`);
    onKeys(element, { Enter: open, " ": choose });
  }

  // An arrow's id is those of its ends. It is followed through forks, which have no text.
  function markNeighbours(inside, className, near, far) {
    const arrows = [...svg.querySelectorAll(".edge")].map((arrow) => [arrow, arrow.id.split("-")]);
    const reached = new Set(inside);
    for (const id of reached) {
      for (const [arrow, ends] of arrows.filter(([, ends]) => ends[near] === id && !inside.has(ends[far]))) {
        const box = svg.getElementById(ends[far]);
        for (const element of [arrow, box]) element.classList.add(className);
        if (!box.querySelector("text")) reached.add(box.id);
      }
    }
  }

  function boxesIn(element) {
    if (element.matches(".node")) return [element];
    const frame = element.getBBox();
    return [...svg.querySelectorAll(".node")].filter((box) => {
      const { x, y } = box.getBBox();
      return x > frame.x && x < frame.x + frame.width && y > frame.y && y < frame.y + frame.height;
    });
  }

  selectionListeners.push(({ row, diagram: wanted, source }) => {
    const isHere = row !== root && (row === diagram.shown || elements?.has(row));
    const home = wanted ?? (isHere ? diagram.shown : ancestorsOf(row).findLast(hasDiagram) ?? root);
    if (home !== diagram.shown) show(home);
    for (const marked of svg.querySelectorAll(".selected, .feeder, .fed")) marked.classList.remove("selected", "feeder", "fed");
    // A module that is drawn open with no frame is the boxes inside it.
    const own = elements.has(row) ? [elements.get(row)] : [...elements].filter(([its]) => isWithin(its, row)).map(([, box]) => box);
    if (row === home || row === root || !own.length) return;
    own.forEach((element) => element.classList.add("selected"));
    const inside = new Set(own.flatMap(boxesIn).map((box) => box.id));
    markNeighbours(inside, "feeder", 1, 0);
    markNeighbours(inside, "fed", 0, 1);
    if (source !== canvas) bringIntoView(own[0]);
  });

  canvas.onpointerdown = () => (travelled = 0);
  canvas.onpointermove = (event) => {
    if (event.buttons !== 1 || event.pointerType !== "mouse") return;
    travelled += Math.abs(event.movementX) + Math.abs(event.movementY);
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
  const goUp = () => select(diagram.shown, { diagram: ancestorsOf(diagram.shown).findLast(hasDiagram) ?? root });
  byId("zoom-fit").onclick = fit;
  onKeys(canvas, { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: fit, Escape: goUp, Backspace: goUp });
}
