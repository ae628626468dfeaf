import { el, empty, facts, link } from "../dom.js";
import { address } from "../route.js";
import { meter, numberColumn, table, textColumn } from "../table.js";
import { bytes, dateTime, duration, factor, number, percent, span } from "../units.js";
import { memoryChart } from "./memory.js";
import { noData } from "./overview.js";
import { nodeColumn, pointColumns } from "./points.js";

function nodeState(node) {
  if (node.revoked) return "revoked";
  if (node.silent_ns > 3e9) return `silent for ${span(node.silent_ns)}`;
  return node.connected ? "connected" : "disconnected";
}

function stateBadge(state, isGood = state === "connected") {
  return el(isGood ? "span.badge.good" : "span.badge.bad", null, state);
}

function labelsText(node) {
  return Object.entries(node.labels)
    .map((pair) => pair.join("="))
    .join(" ");
}

function coordinatorTable(status) {
  const role = (row) =>
    !row.reachable ? "unreachable" : row.address === status.leader ? "leader" : row.voter ? "voter" : "learner";
  const columns = [
    textColumn("Coordinator", (row) => row.address),
    textColumn("Role", role, (row) => stateBadge(role(row), row.reachable)),
    textColumn("Version", (row) => row.version),
    textColumn("History since", (row) => row.history && dateTime(row.history.from_ns / 1e9)),
    numberColumn("History", (row) => row.history_bytes, bytes),
    numberColumn("Nodes", (row) => row.connected_nodes),
    textColumn("Problems", (row) => row.problems.join("; ") || "none"),
  ];
  return table(columns, status.coordinators);
}

export function nodesView(page) {
  const columns = [
    nodeColumn("Node", (node) => node.name),
    textColumn("State", nodeState, (node) => stateBadge(nodeState(node))),
    textColumn("Labels", labelsText),
    textColumn("Address", (node) => node.address),
    textColumn("Version", (node) => node.version),
    numberColumn("Clock offset", (node) => node.clock_offset_ns, duration),
    numberColumn("Clock bound", (node) => node.clock_bound_ns, duration),
  ];
  const troubledFirst = (a, b) => (nodeState(a) === "connected") - (nodeState(b) === "connected");
  const draw = (report) =>
    report.nodes.length ? table(columns, report.nodes.toSorted(troubledFirst)) : noData(report);
  return {
    title: "Nodes",
    content: [
      page.panel("Coordinators, now", page.status, coordinatorTable),
      page.panel("Nodes, now", page.ask("nodes"), draw),
    ],
  };
}

/** The other nodes' calls of a point: the cluster's, less this node's. */
function peersOf({ cluster, ...own }) {
  const [calls, nodes] = [cluster.good + cluster.bad - own.good - own.bad, cluster.nodes - 1];
  return {
    avg_ns: calls > 0 ? (cluster.total_ns - own.total_ns) / calls : null,
    calls_per_second: nodes > 0 ? (cluster.calls_per_second - own.calls_per_second) / nodes : null,
  };
}

function besidePeers({ points, node }) {
  if (points.length === 0) return empty("This node has reported no calls in this range.");
  const rows = points.map((row) => ({ ...row, peers: peersOf(row) }));
  const over = (row) => (row.avg_ns != null && row.peers.avg_ns ? row.avg_ns / row.peers.avg_ns : null);
  const columns = [
    ...pointColumns(node.name),
    numberColumn("Bad", (row) => row.bad / row.ticks, percent),
    numberColumn("P99", (row) => row.p99_ns, duration),
    numberColumn("Calls/s", (row) => row.calls_per_second),
    numberColumn("Peers' calls/s", (row) => row.peers.calls_per_second),
    numberColumn("Mean", (row) => row.avg_ns, duration),
    numberColumn("Peers' mean", (row) => row.peers.avg_ns, duration),
    numberColumn("Over peers'", over, factor),
    { title: "", cell: (row) => meter(over(row) / 4, over(row) >= 1.5 ? "bad" : "plain") },
  ];
  return table(columns, rows, "Over peers'", 20);
}

function watchedProcesses(report) {
  if (report.watched.length === 0) return empty("The agent watches no process here.");
  const perSecond =
    (key) =>
    ({ counters }) =>
      counters?.software[key] == null ? null : counters.software[key] / counters.elapsed_ns;
  const columns = [
    textColumn("Program", (row) => row.program),
    numberColumn("PID", (row) => row.pid, String),
    numberColumn("RSS", (row) => row.rss, bytes),
    numberColumn("CPU", perSecond("task_clock_ns"), percent),
    numberColumn("Waits for a CPU", perSecond("runnable_ns"), percent),
    numberColumn("Throttled", perSecond("throttled_ns"), percent),
    numberColumn("Faults/s", perSecond("page_faults"), (rate) => number(rate && rate * 1e9)),
    numberColumn("IPC", (row) => row.counters?.ipc),
    { title: "", cell: (row) => link(address("profile", { node: report.node.name, program: row.program }), "Profile") },
  ];
  const largest = report.watched.toSorted((a, b) => b.rss - a.rss);
  return [
    table(columns, largest),
    memoryChart(report, largest, (row) => `${row.program} ${row.pid}`, "rss", "Resident memory"),
  ];
}

export function nodeView(page, { node }) {
  const draw = (report) => [
    facts([
      ["State", stateBadge(nodeState(report.node))],
      ["Labels", labelsText(report.node) || "none"],
      ["Address", report.node.address ?? "N/A"],
      ["Version", report.node.version ?? "N/A"],
      ["Clock bound", duration(report.node.clock_bound_ns)],
    ]),
    el("h3", null, "Its points", el("small", null, "Peers are all other nodes that have the point.")),
    besidePeers(report),
    el("h3", null, "Its processes"),
    watchedProcesses(report),
  ];
  return {
    title: node,
    section: "nodes",
    content: [el("div.heading", null, el("h1", null, node)), page.panel("", page.ask("node", { node }), draw)],
  };
}
