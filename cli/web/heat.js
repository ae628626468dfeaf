import { el, fill, hideTip, hint, link, showTip, themeColour, whenSized } from "./dom.js";
import { nodeAddress } from "./route.js";
import { counted, duration, factor, naturalOrder, number } from "./units.js";

// A row for each point or peer, and a column for each node. The colour is the cell's mean over its row's usual one.

const ROW_HEIGHT = 22;
const WIDEST_COLUMN = 180;
const NARROWEST_NAMED = 20;
const MOST_PINNED = 12;
const FIRST_ROWS = 30;
const PINNED_GAP = 16;
/** The mean of fewer calls is drawn faintly, and puts no node first. */
const SURE_CALLS = 30;
/** Each colour from its factor up. */
const HEAT_STEPS = [
  [5, "heat-4"],
  [3, "heat-3"],
  [2, "heat-2"],
  [1.5, "heat-1"],
  [2 / 3, "heat-0"],
  [0, "heat-fast"],
];

function ratio(row, node) {
  return row.avg_ns[node] == null ? null : row.avg_ns[node] / Math.max(row.usual_ns, 1);
}

function sureRatio(row, node) {
  return row.calls[node] >= SURE_CALLS ? ratio(row, node) : 0;
}

/** Places, with those that stand out first. */
function worstFirst(count, worst) {
  const scores = Array.from({ length: count }, (_, place) => worst(place));
  const rank = (place) => (scores[place] >= 1.5 ? scores[place] : 0);
  const places = [...scores.keys()].sort((a, b) => rank(b) - rank(a));
  return { places, standingOut: places.filter(rank).length };
}

/** If the nodes do not all fit with their names, those that stand out keep theirs, and the rest share the room. */
function layOut({ nodes, rows }, room) {
  const named = (node, place, width) => ({ nodes: [node], left: place * width, width, name: nodes[node] });
  if (nodes.length * NARROWEST_NAMED <= room) {
    return nodes.map((_, node) => named(node, node, Math.min(WIDEST_COLUMN, Math.floor(room / nodes.length))));
  }
  const { places, standingOut } = worstFirst(nodes.length, (node) =>
    Math.max(...rows.map((row) => sureRatio(row, node))),
  );
  const pinned = places.splice(0, Math.min(standingOut, MOST_PINNED, Math.floor(room / 80)));
  const start = pinned.length && pinned.length * ROW_HEIGHT + PINNED_GAP;
  const each = Math.ceil(places.length / Math.floor((room - start) / 3));
  const count = Math.ceil(places.length / each);
  const edge = (place) => start + Math.round((place * (room - start)) / count);
  places.sort((a, b) => a - b);
  const shared = (_, place) => ({
    nodes: places.slice(place * each, (place + 1) * each),
    left: edge(place),
    width: edge(place + 1) - edge(place),
  });
  return [...pinned.map((node, place) => named(node, place, ROW_HEIGHT)), ...Array.from({ length: count }, shared)];
}

/** The node that a column shows in a row: its slowest, among those with enough calls if there are any. */
function shownNode(row, column) {
  const weight = (node) => (ratio(row, node) ?? -1) + 1e6 * sureRatio(row, node);
  return column.nodes.reduce((worst, node) => (weight(node) > weight(worst) ? node : worst));
}

function paintCells(canvas, rows, columns) {
  const [width, height] = [columns.at(-1).left + columns.at(-1).width, rows.length * ROW_HEIGHT];
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d");
  const colours = HEAT_STEPS.map(([least, name]) => [least, themeColour(name)]);
  const [none, ink, hotInk] = ["line", "text", "on-heat"].map(themeColour);
  context.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(context, { font: "12px system-ui, sans-serif", textAlign: "center", textBaseline: "middle" });
  rows.forEach((row, place) => {
    for (const column of columns) {
      const [node, top, gap] = [shownNode(row, column), place * ROW_HEIGHT, column.name ? 2 : 0];
      const value = ratio(row, node);
      context.globalAlpha = value == null || row.calls[node] >= SURE_CALLS ? 1 : 0.35;
      context.fillStyle = value == null ? none : colours.find(([least]) => value >= least)[1];
      if (value == null)
        context.fillRect(column.left + (gap && column.width / 2 - 4), top + 10, gap ? 6 : column.width, 1);
      else context.fillRect(column.left, top, column.width - gap, ROW_HEIGHT - 2);
      if (value == null || column.width < 60) continue;
      context.fillStyle = value >= 3 && context.globalAlpha === 1 ? hotInk : ink;
      context.globalAlpha = 1;
      context.fillText(duration(row.avg_ns[node]), column.left + column.width / 2 - 1, top + ROW_HEIGHT / 2);
    }
  });
}

function columnHeads(columns) {
  const isLevel = columns.every(({ name, width }) => !name || name.length * 7 < width);
  const head = ({ name, left, width }) =>
    el("a", { href: nodeAddress(name), title: name, style: { left: `${left}px`, width: `${width - 2}px` } }, name);
  const [named, shared] = [columns.filter(({ name }) => name), columns.filter(({ name }) => !name)];
  const rest = shared.reduce((count, column) => count + column.nodes.length, 0);
  const each = shared[0]?.nodes.length > 1 ? `; each strip is the slowest of ${shared[0].nodes.length}` : "";
  const caption =
    rest > 0 &&
    el(
      "span",
      { style: { left: `${shared[0].left}px` } },
      `${number(rest)}${named.length ? " other" : ""} nodes, by name${each}`,
    );
  const height = isLevel ? 20 : Math.min(130, 10 + 7 * Math.max(...named.map(({ name }) => name.length)));
  return el(
    isLevel ? "div.heads" : "div.heads.upright",
    { style: { height: `${height}px` } },
    named.map(head),
    caption,
  );
}

function heatLegend(usual) {
  const key = (name, text) => el("span", null, el("i", { style: { background: `var(--${name})` } }), text);
  const steps = HEAT_STEPS.toReversed().map(([least, name]) =>
    key(name, least >= 1 ? `${least}×+` : least ? "usual" : "faster"),
  );
  return el(
    "p.legend",
    null,
    el("span", null, `Mean latency over ${usual}:`),
    steps,
    el("span", null, `Pale: under ${SURE_CALLS} calls. Dash: none.`),
  );
}

function drawRows(report, rows, { describe, cellHref }) {
  const [canvas, heads] = [el("canvas", { role: "img", ariaLabel: "Heat map of mean latencies" }), el("div")];
  let columns = [];
  const cellAt = ({ offsetX, offsetY }) => {
    const [row, column] = [
      rows[Math.floor(offsetY / ROW_HEIGHT)],
      columns.find(({ left, width }) => offsetX >= left && offsetX < left + width),
    ];
    return row && column && { row, node: shownNode(row, column) };
  };
  canvas.onmouseleave = hideTip;
  canvas.onmousemove = (event) => {
    const { row, node } = cellAt(event) ?? {};
    if (!row) return hideTip();
    const figures = row.calls[node] > 0 && [
      `${duration(row.avg_ns[node])}, ${factor(ratio(row, node))} the usual ${duration(row.usual_ns)}`,
      counted(row.calls[node], "call"),
    ];
    showTip(event, report.nodes[node], describe(row).name, figures || "No calls were reported");
  };
  canvas.onclick = (event) => {
    const cell = cellAt(event);
    if (cell) location.hash = cellHref(cell.row, report.nodes[cell.node]);
  };
  const cells = whenSized(el("div.cells", null, canvas), (room) => {
    columns = layOut({ nodes: report.nodes, rows }, room);
    paintCells(canvas, rows, columns);
    // Not during this round of layout, which it would change.
    requestAnimationFrame(() => fill(heads, columnHeads(columns)));
  });
  const rowHead = ({ name, detail, href }) =>
    el(
      "div",
      { title: `${name} ${detail ?? ""}` },
      href ? link(href, name) : name,
      detail && el("small", null, detail),
    );
  return el("div.heat", null, el("div"), heads, el("div.names", null, rows.map(describe).map(rowHead)), cells);
}

/** `describe` gives a row's `name`, `detail` and `href`, and `cellHref` where a click on its cell of a node leads. */
export function heatMap(report, options) {
  const names = new Map(report.rows.map((row) => [row, options.describe(row).name]));
  const byName = report.rows.toSorted((a, b) => naturalOrder(names.get(a), names.get(b)));
  const worst = (place) => Math.max(...report.nodes.map((_, node) => sureRatio(byName[place], node)));
  const rows = worstFirst(byName.length, worst).places.map((place) => byName[place]);
  const leftOut =
    report.rows_left_out > 0 && hint(`Rows that stand out less, and are left out: ${number(report.rows_left_out)}.`);
  const onclick = () => fill(body, drawRows(report, rows, options), leftOut);
  const rest = rows.length > FIRST_ROWS ? el("button.more", { onclick }, `Show all ${rows.length} rows`) : leftOut;
  const body = el("div", null, drawRows(report, rows.slice(0, FIRST_ROWS), options), rest);
  return [heatLegend(options.usual), body];
}
