// The cost map, an icicle of the tree.
byId("costs").hidden = !data.costs.length;
if (data.costs.length) {
  const map = byId("map");
  const choice = byId("cost");
  const LEVELS = 7;
  const LEVEL_HEIGHT = 26;
  const NARROWEST = 0.15; // percent
  let top = root;
  for (const cost of data.costs) {
    choice.add(new Option(cost.heading, cost.figure, false, cost.figure === data.cost));
  }
  const costOf = (row) => row.all[choice.value];
  const costly = (siblings) => siblings.filter(costOf);

  function read(row) {
    const share = ((100 * costOf(row)) / costOf(root)).toFixed(1);
    byId("cost-reading").textContent = `${row.texts.slice(0, row.parent ? 2 : 1).join(" ")}: ${row.allTexts[choice.value]}, ${share}%`;
  }

  function draw() {
    if (!costOf(top) || (selected !== top && !ancestorsOf(selected).includes(top))) top = root;
    map.replaceChildren();
    let levels = 0;
    const pending = [[top, 0, 0]];
    while (pending.length) {
      let [row, left, level] = pending.pop();
      const width = (100 * costOf(row)) / costOf(top);
      if (width < NARROWEST || level === LEVELS) continue;
      levels = Math.max(levels, level + 1);
      const words = `${row.texts[0]}  ${row.allTexts[choice.value]}`;
      const cell = add(map, "div", width > 2 ? words : "", row === selected ? "selected" : "");
      Object.assign(cell.style, { left: `${left}%`, width: `${width}%`, top: `${level * LEVEL_HEIGHT}px`, background: row.fill });
      cell.onclick = () => zoom(row);
      cell.onpointerenter = () => read(row);
      for (const child of row.children) {
        pending.push([child, left, level + 1]);
        left += (100 * costOf(child)) / costOf(top);
      }
    }
    map.style.height = `${levels * LEVEL_HEIGHT}px`;
    read(selected);
  }

  function zoom(row) {
    if (row === top) top = row.parent ?? root;
    else if (row.children.length) top = row;
    select(row);
  }

  const move = (row) => row && select(row);
  const beside = (by) => {
    const siblings = costly(selected.parent?.children ?? []);
    move(siblings[siblings.indexOf(selected) + by]);
  };
  onKeys(map, {
    ArrowLeft: () => beside(-1),
    ArrowRight: () => beside(1),
    ArrowDown: () => move(costly(selected.children)[0]),
    ArrowUp: () => move(selected.parent),
    Enter: () => zoom(selected),
  });
  map.onpointerleave = () => read(selected);
  choice.onchange = draw;
  selectionListeners.push(draw);
  draw();
}

// Live memory at each operation.
byId("memory").hidden = !data.memory;
if (data.memory) {
  const { above, nodes, texts, floor, top } = data.memory;
  const chart = byId("chart");
  const most = Math.max(...above);
  const peak = above.indexOf(most);
  let cursor;
  chart.firstElementChild.setAttribute("viewBox", `0 0 ${above.length} 100`);
  const steps = above.map((bytes, at) => `V${100 - (97 * bytes) / (most || 1)}H${at + 1}`);
  byId("area").setAttribute("d", `M0 100${steps.join("")}V100Z`);
  byId("memory-scale").textContent =
    `Operations run from left to right. The height goes from the ${floor} of weights and buffers to ${top} above them. The selected layer's first run is shaded.`;

  function read(at) {
    cursor = Math.min(Math.max(at, 0), above.length - 1);
    byId("cursor").setAttribute("d", `M${cursor + 0.5} 0V100`);
    byId("memory-reading").textContent = (cursor === peak ? "Peak: " : "") + texts[cursor];
  }

  chart.onpointermove = (event) => {
    const pane = chart.getBoundingClientRect();
    read(Math.floor(((event.clientX - pane.left) / pane.width) * above.length));
  };
  chart.onpointerleave = () => read(peak);
  onKeys(chart, {
    ArrowLeft: () => read(cursor - 1),
    ArrowRight: () => read(cursor + 1),
    Home: () => read(0),
    End: () => read(Infinity),
    Escape: () => read(peak),
  });
  selectionListeners.push((row) => {
    const [start, stop] = row.span.map((end) => nodes.filter((node) => node < end).length);
    byId("band").setAttribute("x", start);
    byId("band").setAttribute("width", row === root ? 0 : Math.max(stop - start, 0));
  });
  read(peak);
}
