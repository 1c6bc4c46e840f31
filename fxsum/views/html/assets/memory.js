// Memory over the whole call or step, stacked by kind.
byId("memory").hidden = !data.memory;
if (data.memory) {
  const { title, peakWord, kinds, moments, edges, stretches, peak, allowance, limit, limitWords, verdict } = data.memory;
  const [factor, unit] = data.memory.unit;
  const chart = byId("chart");
  const [LEFT, TOP, BOTTOM] = [64, 16, 222];
  const sum = (sizes) => sizes.reduce((a, b) => a + b, 0);
  const most = sum(moments[peak].sizes);
  const ceiling = Math.max(most, limit ?? 0, 1);
  const x = (share) => LEFT + share * (chart.clientWidth - LEFT - 6);
  const y = (bytes) => BOTTOM - ((BOTTOM - TOP) * bytes) / ceiling;
  const middle = (at) => x((edges[at] + edges[at + 1]) / 2);
  let cursor = peak;

  function shape(parent, tag, attributes, text = "") {
    const element = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return element;
  }

  function drawAxes(svg) {
    const decade = 10 ** Math.floor(Math.log10(ceiling / factor / 4));
    const step = [1, 2, 5, 10].map((times) => times * decade).find((size) => ceiling / factor / size <= 6);
    for (let tick = 0; tick * factor <= ceiling; tick += step) {
      shape(svg, "path", { class: "grid", d: `M${LEFT - 4} ${y(tick * factor)}H${x(1)}` });
      shape(svg, "text", { class: "tick", x: LEFT - 7, y: y(tick * factor) + 4, "text-anchor": "end" }, `${Number(tick.toPrecision(3))} ${unit}`);
    }
    for (const [phase, left, right] of stretches.filter(([, left, right]) => x(right) - x(left) > 30)) {
      shape(svg, "text", { class: "phase", x: x((left + right) / 2), y: BOTTOM + 22, "text-anchor": "middle" }, phase);
    }
  }

  function draw() {
    chart.replaceChildren();
    const svg = shape(chart, "svg", { "aria-hidden": true });
    drawAxes(svg);
    // Each band is filled down to the axis, so the highest goes first.
    for (const [kind, [, fill]] of [...kinds.entries()].reverse()) {
      const steps = moments.map(({ sizes }, at) => `V${y(sum(sizes.slice(0, kind + 1)))}H${x(edges[at + 1])}`);
      shape(svg, "path", { class: "kind", fill, d: `M${LEFT} ${BOTTOM}${steps.join("")}V${BOTTOM}Z` });
    }
    for (const [, left] of stretches.slice(1)) shape(svg, "path", { class: "border", d: `M${x(left)} ${TOP}V${BOTTOM + 24}` });
    if (limit) {
      shape(svg, "path", { class: "limit", d: `M${LEFT} ${y(limit)}H${x(1)}` });
      shape(svg, "text", { x: x(middle(peak) < x(0.6) ? 1 : 0), y: y(limit) - 4, "text-anchor": middle(peak) < x(0.6) ? "end" : "start" }, limitWords);
    }
    // A short peak is too thin to show how high the allowance reaches.
    if (allowance) shape(svg, "path", { id: "needed", d: `M${middle(peak)} ${y(most - allowance)}V${y(most)}m-6 0h12` });
    shape(svg, "circle", { id: "summit", cx: middle(peak), cy: y(most - allowance), r: 3.5 });
    shape(svg, "path", { id: "cursor" });
    shape(svg, "path", { id: "band" });
    markSelection();
    read(cursor);
  }

  function markSelection() {
    const { row, place } = selection;
    const isSelected = (name) => (place?.module.name ? `${name}.`.startsWith(`${place.module.name}.`) : row !== root && isWithin(rowOf(name), row));
    const marks = moments.map(({ module: name }, at) =>
      isSelected(name) ? `M${x(edges[at])} ${BOTTOM + 2}v5H${x(edges[at + 1]) + 1}v-5Z` : "");
    byId("band").setAttribute("d", marks.join(""));
  }

  function read(at) {
    cursor = Math.min(Math.max(at, 0), moments.length - 1);
    byId("cursor").setAttribute("d", `M${middle(cursor)} ${TOP}V${BOTTOM}`);
    byId("memory-reading").textContent = (cursor === peak ? `${peakWord}: ` : "") + moments[cursor].reading;
    byId("memory-key").replaceChildren();
    kinds.forEach(([name, fill], kind) => addKey(byId("memory-key"), fill, `${name} ${moments[cursor].texts[kind]}`));
  }

  function point(event) {
    const across = event.clientX - chart.getBoundingClientRect().left;
    read(edges.findLastIndex((edge) => x(edge) <= across));
  }

  const choose = () => selectModule(moments[cursor].module);
  chart.onpointermove = point;
  chart.onpointerleave = () => read(peak);
  chart.onclick = (event) => choose(point(event));
  onKeys(chart, {
    ArrowLeft: () => read(cursor - 1),
    ArrowRight: () => read(cursor + 1),
    Home: () => read(0),
    End: () => read(Infinity),
    Escape: () => read(peak),
    Enter: choose,
  });
  byId("memory-title").textContent = title;
  byId("memory-verdict").textContent = verdict;
  selectionListeners.push(markSelection);
  new ResizeObserver(() => chart.clientWidth && draw()).observe(chart);
  addJump("memory", "Memory");
  draw();
}
