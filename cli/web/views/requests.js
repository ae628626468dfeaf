import { saved } from "../data.js";
import { el, empty, facts, hint, link, select } from "../dom.js";
import { heatMap } from "../heat.js";
import { address, changeParams, nodeAddress, pointAddress } from "../route.js";
import { meter, numberColumn, table, textColumn } from "../table.js";
import { dateTime, duration, number, percent, pointName } from "../units.js";
import { nodeColumn, pointHeading } from "./points.js";

function stageName(stage) {
  return `${stage.module ? pointName(stage) : stage.point}${stage.peer ? ` → ${stage.peer}` : ""}`;
}

function stageLink(stage) {
  return stage.module ? link(pointAddress("point", stage), stageName(stage)) : stageName(stage);
}

function breakdown(report) {
  if (report.requests === 0) return empty("No slow request of this point was captured in this range.");
  const hasExcess = report.typical_ns != null && report.tail_ns > report.typical_ns;
  const share = (row) =>
    hasExcess ? (row.tail_ns - row.typical_ns) / (report.tail_ns - report.typical_ns) : row.tail_ns / report.tail_ns;
  const columns = [
    textColumn("Stage", stageName, stageLink),
    nodeColumn("Node", (row) => row.node),
    numberColumn("In slow requests", (row) => row.tail_ns, duration),
    numberColumn("In ordinary ones", (row) => row.typical_ns, duration),
    numberColumn(hasExcess ? "Share of the excess" : "Share of the time", share, (value) =>
      percent(Math.round(value * 100) / 100 + 0),
    ),
    { title: "", cell: (row) => meter(share(row), "bad") },
  ];
  const example = (id) => link(address("trace", { id }), id);
  return [
    facts([
      ["Slow from", duration(report.threshold_ns)],
      ["Slow calls", number(report.slow_calls)],
      ["Captured", number(report.requests)],
      ["Of those, in part", number(report.partial_requests)],
      ["Their mean", duration(report.tail_ns)],
      ["Ordinary mean", duration(report.typical_ns)],
    ]),
    el("h3", null, "Open a request's waterfall"),
    el("p.actions.examples", null, report.examples.map(example)),
    el("h3", null, "Mean time on the critical path"),
    table(columns, report.stages, null, 8),
  ];
}

export function tailView(page, { program, point, node, percentile = "99" }) {
  const choices = ["90", "99", "99.9", "99.99"].map((value) => [value, `P${value}`]);
  const choice = saved
    ? "P99"
    : select("Percentile", choices, percentile, (value) => changeParams({ percentile: value }));
  const panel = page.panel(
    ["Calls at ", choice, " or slower"],
    page.ask("tail", { program, point, node, percentile }),
    breakdown,
  );
  return {
    title: `Slow requests of ${point}`,
    section: "points",
    content: [pointHeading("tail", { program, point, node }), panel],
  };
}

function waterfall({ stages, reasons }) {
  const start = Math.min(...stages.map((stage) => stage.start_ns));
  const length = Math.max(1, ...stages.map((stage) => stage.start_ns - start + stage.duration_ns));
  const depthOf = (stage) => (stage.parent == null ? 0 : 1 + depthOf(stages[stage.parent]));
  const longest = Math.max(...stages.map((stage) => stage.critical_ns));
  const line = (stage) => {
    const style = {
      marginLeft: `${(100 * (stage.start_ns - start)) / length}%`,
      width: `${(100 * stage.duration_ns) / length}%`,
    };
    const title = `Starts at ${duration(stage.start_ns - start)} ± ${duration(stage.clock_bound_ns)}`;
    const outcome =
      stage.outcome !== "good" && el("span.badge.bad", null, stage.outcome === "bad" ? "Bad" : "Not ended");
    return el(
      "tr",
      null,
      el(
        "td",
        { style: { paddingLeft: `${8 + 16 * Math.min(depthOf(stage), 12)}px` } },
        stageLink(stage),
        " ",
        outcome,
      ),
      el("td", null, link(nodeAddress(stage.node), stage.node)),
      el("td.number", null, duration(stage.duration_ns)),
      el("td.number", null, duration(stage.critical_ns), stage.network_ns != null && "*"),
      el("td.track", { title }, el(stage.critical_ns === longest ? "i.bad" : "i", { style })),
    );
  };
  const ruler = el(
    "th.track",
    null,
    el(
      "div.ruler",
      null,
      [0, 0.25, 0.5, 0.75, 1].map((share) => el("span", null, share ? duration(share * length) : "0")),
    ),
  );
  const head = el(
    "tr",
    null,
    el("th", null, "Stage"),
    el("th", null, "Node"),
    el("th.number", null, "Duration"),
    el("th.number", null, "Critical"),
    ruler,
  );
  const bound = Math.max(...stages.map((stage) => stage.clock_bound_ns));
  return [
    facts([
      ["Began", dateTime(start / 1e9)],
      ["Took", duration(length)],
      ["Stages", number(stages.length)],
      ["Clocks agree within", duration(bound)],
    ]),
    reasons.map((reason) => el("p.note", null, `Partial: ${reason}`)),
    el("div.scrolls", null, el("table.waterfall", null, el("thead", null, head), el("tbody", null, stages.map(line)))),
  ];
}

export function traceView(page, { id }) {
  const legend = hint(
    "Critical is a stage's own time on the critical path, and the red bar has the most of it. * Network and queueing: the time outside the callee's stage.",
  );
  const panel = page.panel("", page.ask("trace", { id }), (report) => [
    report.traces.toReversed().map(waterfall),
    legend,
  ]);
  return {
    title: `Request ${id}`,
    section: "points",
    content: [el("div.heading", null, el("h1", null, `Request ${id}`)), panel],
  };
}

export function linksView(page, { program, point }) {
  const draw = (report) => {
    const [first, points] = [report.rows[0], report.points_with_peers];
    if (points.length === 0) return empty("No call in this range names a peer. Programs do that with SetPeer.");
    const choices = points.map((row) => [pointAddress("links", row), `${pointName(row)} (${row.program})`]);
    const choice = select(
      "Point",
      first ? choices : [["", "Choose a point"], ...choices],
      first ? pointAddress("links", first) : "",
      (hash) => location.assign(hash),
    );
    const describe = (row) => ({
      name: `to ${row.peer}`,
      href: report.nodes.includes(row.peer) && nodeAddress(row.peer),
    });
    return [
      el(
        "p.form",
        null,
        choice,
        el("span.hint", null, "Columns are callers. A slow row is a slow peer, and a slow cell a slow link."),
      ),
      first
        ? heatMap(report, {
            describe,
            cellHref: (row, node) => pointAddress("point", row, node),
            usual: "the median peer's",
          })
        : empty("This point has no calls to a peer here."),
    ];
  };
  return { title: "Links", content: page.panel("Callers by peer", page.ask("links", { program, point }), draw) };
}
