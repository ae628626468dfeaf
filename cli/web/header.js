import { saved } from "./data.js";
import { el, fill, link, select } from "./dom.js";
import { address, changeParams, currentRoute, nodeAddress } from "./route.js";
import { counted, number, period, span, toSeconds } from "./units.js";

const SECTIONS = ["Overview", "Points", "Nodes", "Links", "Memory", "Profile"];
const RANGES = {
  "1m": "minute",
  "5m": "5 minutes",
  "15m": "15 minutes",
  "1h": "hour",
  "6h": "6 hours",
  "24h": "24 hours",
  "7d": "7 days",
  "30d": "30 days",
};
const NAMED_NODES = 3;

export function showNavigation(section) {
  const tab = (text) =>
    el("a", { href: address(text.toLowerCase()), ariaCurrent: text.toLowerCase() === section ? "page" : null }, text);
  fill(document.querySelector("nav"), el("strong", null, "ubdiag"), SECTIONS.map(tab));
}

export function showControls(marks, refresh) {
  const controls = document.getElementById("controls");
  if (saved) return fill(controls, el("span.badge", null, `Saved report${saved.label ? ` of ${saved.label}` : ""}`));
  const { last = "5m", from, to, label = "" } = currentRoute().params;
  const key = (range) => JSON.stringify([range.last ?? "", range.from ?? "", range.to ?? ""]);
  const choices = [
    ...Object.entries(RANGES).map(([length, text]) => [key({ last: length }), `Last ${text}`]),
    ...marks.slice(-10).map(({ name }) => [key({ from: name }), `Since ${name}`]),
  ];
  const chosen = key(from ? { from, to } : { last });
  if (!choices.some(([value]) => value === chosen)) choices.unshift([chosen, from ? "Chosen range" : `Last ${last}`]);
  const choose = (value) =>
    changeParams(Object.fromEntries(JSON.parse(value).map((part, at) => [["last", "from", "to"][at], part])));
  const onchange = ({ target }) => target.reportValidity() && changeParams({ label: target.value.trim() });
  const filter = el("input", {
    value: label,
    placeholder: "label=value",
    ariaLabel: "Only nodes with this label",
    title: "Only nodes with this label, written as key=value",
    pattern: "[^=]+=.*",
    onchange,
  });
  fill(controls, filter, select("Time range", choices, chosen, choose), el("button", { onclick: refresh }, "Refresh"));
}

function doubt(title, names) {
  if (names.length === 0) return null;
  const links = names.slice(0, NAMED_NODES).map((name, at) => [at > 0 && ", ", link(nodeAddress(name), name)]);
  return el(
    "span.doubt",
    null,
    `${title}: `,
    links,
    names.length > NAMED_NODES && ` and ${number(names.length - NAMED_NODES)} more`,
  );
}

/** `report` is the one that the view rests on, if it has come, and `status` the coordinators'. */
export function showCoverage(report, status, outage) {
  const strip = document.getElementById("coverage");
  if (outage) return fill(strip, el("span.badge.bad", null, "No answer"), "Coverage is not known.");
  const { coverage, window: range } = report ?? status ?? {};
  if (!coverage) return fill(strip, el("span.badge", null, "Asking the cluster…"));
  const kind = coverage.expected === 0 ? "plain" : coverage.reporting === coverage.expected ? "good" : "bad";
  const lost = status?.coordinators.filter((row) => !row.reachable).length ?? 0;
  const zone = new Date().toLocaleTimeString("en", { timeZoneName: "short" }).split(" ").at(-1);
  fill(
    strip,
    el(`span.badge.${kind}`, null, `${number(coverage.reporting)} of ${counted(coverage.expected, "node")} reporting`),
    range &&
      el(
        "span",
        null,
        `${period(toSeconds(range.from_ns), toSeconds(range.to_ns))} ${zone} (${span(range.duration_ns)})`,
      ),
    doubt("Missing", coverage.missing),
    doubt("Gaps", Object.keys(coverage.gap_ns)),
    doubt("Calls booked late", Object.keys(coverage.late_ns)),
    doubt("Programs unreadable", Object.keys(coverage.partial_ns)),
    doubt("Calls lost", Object.keys(coverage.lost_calls)),
    lost > 0 &&
      el(
        "a.doubt",
        { href: address("nodes") },
        `${lost} of ${status.coordinators.length} coordinators unreachable${status.leader ? "" : ", and no leader"}`,
      ),
  );
}
