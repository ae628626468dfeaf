import { lineChart } from "../charts.js";
import { command, el, empty, hint } from "../dom.js";
import { flameGraph } from "../flame.js";
import { numberColumn, table, textColumn } from "../table.js";
import { bytes, span, toSeconds } from "../units.js";
import { nodeColumn } from "./points.js";

const MOST_LINES = 6;
const BYTE_STEPS = Array.from({ length: 50 }, (_, power) => 2 ** power);

/** Of the first few `processes`. */
export function memoryChart(report, processes, name, key, title) {
  const line = (row) => ({
    label: name(row),
    seconds: row.samples.map((sample) => toSeconds(sample.time_ns)),
    values: row.samples.map((sample) => sample[key]),
  });
  const lines = processes
    .filter((row) => row.samples.length > 0)
    .slice(0, MOST_LINES)
    .map(line);
  return lines.length > 0 && [el("h3", null, title), lineChart(report, lines, { format: bytes, steps: BYTE_STEPS })];
}

function growthTable(report) {
  const judged = `Processes judged: ${report.judged}.${report.too_young ? ` With too few samples in this range: ${report.too_young}.` : ""}`;
  if (report.growing.length === 0)
    return [
      el(
        report.judged ? "p.verdict.good" : "p.verdict",
        null,
        report.judged ? "No watched process grows." : "No process has been watched for long enough in this range.",
      ),
      hint(judged),
    ];
  const rate = (value) => (value == null ? bytes(value) : `${bytes(value)}/s`);
  const verdict = (row) => row.verdict.replace("_", " ");
  const holder = (row) => [row.key, row.frame].filter(Boolean).join(", ") || "not known";
  const columns = [
    nodeColumn("Node", (row) => row.node),
    textColumn("Program", (row) => `${row.program} ${row.pid}`),
    textColumn("Verdict", verdict, (row) =>
      el(row.verdict === "unlike_peers" ? "span.badge.bad" : "span.badge", null, verdict(row)),
    ),
    numberColumn("RSS", (row) => row.rss, bytes),
    numberColumn("Growth", (row) => row.bytes_per_second, rate),
    numberColumn("Peers'", (row) => row.peers_bytes_per_second, rate),
    numberColumn("At its limit in", (row) => row.limit_reached_in_ns, span),
    textColumn("Held by", holder),
  ];
  return [
    table(columns, report.growing),
    hint(judged),
    memoryChart(report, report.growing, (row) => `${row.program} on ${row.node}`, "private", "Private memory"),
  ];
}

function keyTable({ rows }) {
  const columns = [
    textColumn("Key", (row) => `${row.category}.${row.key}`),
    textColumn("Program", (row) => row.program),
    numberColumn("Current", (row) => row.current, bytes),
    numberColumn("Peak of one process", (row) => row.peak, bytes),
    numberColumn("Processes", (row) => row.processes),
    nodeColumn("Largest on", (row) => row.node),
    numberColumn("There", (row) => row.largest_part, bytes),
  ];
  return rows.length ? table(columns, rows, "Current") : empty("No watched program has MemPoints.");
}

function heapGraph({ rows, exact }) {
  const stacks = rows
    .filter((row) => row.current > 0)
    .map((row) => ({ stack: [...(row.stack.length ? row.stack : [row.frame]), row.program], weight: row.current }));
  if (stacks.length) return flameGraph(stacks, (weight) => `${exact ? "" : "about "}${bytes(weight)}`);
  return empty(
    "No heap is being sampled. Start a program with ",
    command("ubdiag run --heap"),
    ", or add a rule with ",
    command("ubdiag cluster collect add"),
    ".",
  );
}

export function memoryView(page) {
  const panels = [
    ["Growth", "growth", growthTable],
    ["By business object, now", "keys", keyTable],
    ["Live heap by call stack, now", "heap", heapGraph],
  ];
  return {
    title: "Memory",
    content: panels.map(([title, topic, draw]) => page.panel(title, page.ask(topic), draw)),
  };
}
