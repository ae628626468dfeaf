import { latencyHeatMap, lineChart, stepMiddles } from "../charts.js";
import { el, empty, facts, hint, link } from "../dom.js";
import { address, nodeAddress, pointAddress } from "../route.js";
import { numberColumn, table, textColumn } from "../table.js";
import { counted, duration, number, percent, pointName } from "../units.js";
import { noData } from "./overview.js";

const PERCENTILES = [
  ["P50", "p50_ns"],
  ["P90", "p90_ns"],
  ["P99", "p99_ns"],
  ["P99.9", "p999_ns"],
];

function figureColumns() {
  const times = [["Mean", "avg_ns"], PERCENTILES[0], ...PERCENTILES.slice(2), ["Max", "max_ns"]];
  return [
    numberColumn("Calls/s", (row) => row.calls_per_second),
    numberColumn("Bad", (row) => row.bad / row.ticks, percent),
    ...times.map(([title, key]) => numberColumn(title, (row) => row[key], duration)),
  ];
}

export function pointColumns(node) {
  return [
    textColumn("Point", pointName, (row) => link(pointAddress("point", row, node), pointName(row))),
    textColumn("Program", (row) => row.program),
  ];
}

export function nodeColumn(title, name) {
  return textColumn(title, name, (row) => name(row) && link(nodeAddress(name(row)), name(row)));
}

export function pointsView(page) {
  const columns = [
    ...pointColumns(),
    ...figureColumns(),
    numberColumn("Nodes", (row) => row.nodes),
    nodeColumn("Slowest", (row) => row.slowest_node),
  ];
  const draw = (report) => (report.points.length ? table(columns, report.points, "P99") : noData(report));
  return { title: "Points", content: page.panel("All points, merged across nodes", page.ask("points"), draw) };
}

/** The heading of the views of one point, with the way to the others. */
export function pointHeading(view, { program, point, node }) {
  const tab = (name, text) =>
    el("a", { href: address(name, { program, point, node }), ariaCurrent: name === view ? "page" : null }, text);
  const where = node
    ? [" on ", link(nodeAddress(node), node), " · ", link(address(view, { program, point }), "all nodes")]
    : " on all nodes";
  const tabs = el("div.tabs", null, tab("point", "Over time"), tab("tail", "Slow requests"), tab("profile", "Profile"));
  return el("div.heading", null, el("h1", null, point, el("small", null, program, where)), tabs);
}

function overTime(report, row) {
  const seconds = stepMiddles(report);
  const line = (label, value, colour) => ({
    label,
    colour,
    seconds,
    values: row.series.map((step, at) => step && value(step, report.steps[at].duration_ns / 1e9)),
  });
  const rates = [
    line("Calls/s", (step, length) => step.ticks / length),
    line("Bad/s", (step, length) => step.bad / length, "bad"),
  ];
  const gaps = row.series.includes(null) ? " Shaded steps have no data." : "";
  return [
    facts([
      ["Calls", number(row.ticks)],
      ["Bad", percent(row.bad / row.ticks)],
      ["Mean", duration(row.avg_ns)],
      ...PERCENTILES.map(([title, key]) => [title, duration(row[key])]),
      ["Max", duration(row.max_ns)],
    ]),
    row.avg_ns != null && [
      el("h3", null, "Calls by duration", el("small", null, `Stronger colour is more calls.${gaps}`)),
      latencyHeatMap(report, row),
      el("h3", null, "Percentiles"),
      lineChart(
        report,
        PERCENTILES.map(([label, key]) => line(label, (step) => (step[key] && Math.max(step[key], 1)) || null)),
        { format: duration, isLog: true },
      ),
    ],
    el("h3", null, "Calls a second"),
    lineChart(report, rates, { format: number, height: 140 }),
  ];
}

export function pointView(page, { program, point, node }) {
  const rowsOf = (report) =>
    report.points.filter((row) => pointName(row) === point && (!program || row.program === program));
  const nothing = () => empty("This point has no calls here in this range.");
  const history = (report) => (rowsOf(report).length ? overTime(report, rowsOf(report)[0]) : nothing());
  const columns = [
    textColumn(
      "Node",
      (row) => row.node,
      (row) => link(pointAddress("point", row, row.node), row.node),
    ),
    ...figureColumns(),
  ];
  const byNode = (report) => [
    rowsOf(report).length ? table(columns, rowsOf(report), "P99") : nothing(),
    report.rows_left_out > 0 &&
      hint(`The report leaves out ${counted(report.rows_left_out, "node")} with a lower P99.`),
  ];
  const panels = [
    page.panel("", page.ask("history", { program, point, node }), history),
    page.panel("By node", page.ask("by_node", { program, point }), byNode),
  ];
  return { title: point, section: "points", content: [pointHeading("point", { program, point, node }), panels] };
}
