import { command, el, empty, hint, link } from "../dom.js";
import { heatMap } from "../heat.js";
import { address, currentRoute, nodeAddress, pointAddress, sharedParams } from "../route.js";
import { counted, pointName } from "../units.js";

const OPEN_FINDINGS = 2;
const CAUSES = {
  slow_stage: "Slow stage",
  slow_everywhere: "Slow everywhere",
  slow_target: "Slow target",
  slow_link: "Slow link",
  throttled: "Throttled",
  cpu_wait: "Waits for CPU",
  build: "Slow build",
  errors: "Errors",
  stopped: "Stopped",
  leak: "Leak",
  busy: "Busy",
};

function nextViews(finding) {
  const { cause, program, point } = finding;
  const isSeenByCallers = cause === "slow_link" || cause === "slow_target";
  // The calls of a link's or a target's point are made elsewhere.
  const node = (finding.outliers[0]?.kind ?? "node") === "node" ? finding.node : null;
  return [
    cause === "leak" && link(address("memory"), "Memory growth"),
    isSeenByCallers && link(pointAddress("links", finding), "Callers by peer"),
    point && link(pointAddress("tail", finding, node), "Slow requests"),
    point && link(pointAddress("point", finding, node), "Over time"),
    finding.node && link(nodeAddress(finding.node), `${finding.node} beside its peers`),
    node &&
      link(
        address("profile", {
          node,
          program,
          point: point && pointName(finding),
          off_cpu: finding.next.includes("--off-cpu"),
        }),
        "Profile",
      ),
  ];
}

function findingCard(finding, place) {
  const line = (title, content) => content.length > 0 && [el("dt", null, title), el("dd", null, content)];
  const details = [
    line("When", finding.when),
    line(
      "Evidence",
      finding.evidence.map((text) => el("div", null, text)),
    ),
    line("As on peers", finding.same_as_peers.join(", ")),
    line("Not measured", finding.not_measured.join(", ")),
    line("Next", [command(finding.next)]),
  ];
  const badge = el(
    finding.cause === "busy" ? "span.badge" : "span.badge.bad",
    null,
    CAUSES[finding.cause] ?? finding.cause,
  );
  const body = [el("dl", null, details), el("p.actions", null, nextViews(finding))];
  return el("details.finding", { open: place < OPEN_FINDINGS }, el("summary", null, badge, finding.summary), body);
}

function findings(report) {
  const isWell = report.compared > 0 && report.coverage.missing.length === 0;
  if (report.verdict)
    return [
      el(isWell ? "p.verdict.good" : "p.verdict", null, report.compared ? report.verdict : report.basis),
      report.compared > 0 && hint(report.basis),
    ];
  return [report.findings.map(findingCard), hint(`${counted(report.findings.length, "finding")}. ${report.basis}`)];
}

export function noData({ coverage }) {
  const { label } = sharedParams();
  if (label && coverage.expected === 0)
    return empty(
      `No node has the label ${label}. `,
      link(address(currentRoute().view, { label: "" }), "Show all nodes"),
    );
  if (coverage.expected > 0)
    return empty("No calls were reported in this range. Choose a longer one, or run a program that has PerfPoints.");
  return empty(
    "No node is here. To add one, run ",
    command("ubdiag cluster token --role agent"),
    ", and then on the node ",
    command("ubdiag agent --data-dir DIR --join TOKEN"),
    ".",
  );
}

export function overviewView(page) {
  const describe = (row) => ({ name: pointName(row), detail: row.program, href: pointAddress("point", row) });
  const cellHref = (row, node) => pointAddress("point", row, node);
  const draw = (report) =>
    report.rows.length ? heatMap(report, { describe, cellHref, usual: "the median node's" }) : noData(report);
  // First, since the findings' coverage is of all peers, whatever the label.
  const heat = page.ask("heat_map");
  return {
    title: "Overview",
    content: [page.panel("Findings", page.ask("why"), findings), page.panel("Points by node", heat, draw)],
  };
}
