import { saved } from "../data.js";
import { command, el, empty, facts, fill, hint, select } from "../dom.js";
import { flameGraph } from "../flame.js";
import { address } from "../route.js";
import { meter, numberColumn, table, textColumn } from "../table.js";
import { duration, number, percent } from "../units.js";
import { pointHeading } from "./points.js";

/** Kept while other views are open, since taking it again would cost the programs again. */
let lastProfile = null;

function profileResult(report) {
  if (report.samples === 0)
    return empty(
      "There are no samples: too little of that time was spent there. For a stage that waits, choose “Time blocked”.",
    );
  const share = (key) => (row) => row[key] / report.weight;
  const columns = [
    textColumn("Function", (row) => row.function),
    textColumn("Module", (row) => row.module),
    numberColumn("With callees", share("cumulative"), percent),
    numberColumn("Self", share("self"), percent),
    { title: "", cell: (row) => meter(share("self")(row)) },
  ];
  const { reporting, expected } = report.coverage;
  return [
    facts([
      ["Samples", number(report.samples)],
      ["Lost", number(report.lost)],
      ["Time", duration(report.weight)],
      ["Over", duration(report.elapsed_ns)],
      ["Nodes", `${reporting} of ${expected}`],
    ]),
    flameGraph(report.stacks, duration),
    el("h3", null, "Functions"),
    table(columns, report.functions, "Self", 15),
  ];
}

function profileForm(page, params, result) {
  const field = (name, placeholder) => el("input", { value: params[name] ?? "", placeholder, spellcheck: false });
  const fields = {
    program: field("program", "All watched"),
    node: field("node", "All"),
    point: field("point", "Anywhere"),
  };
  const kind = select(
    "Measure",
    [
      ["", "CPU time"],
      ["true", "Time blocked"],
    ],
    params.off_cpu ?? "",
  );
  const length = select(
    "Length",
    ["2", "5", "10", "30", "60"].map((seconds) => [seconds, `${seconds} s`]),
    params.seconds ?? "5",
  );
  const button = el("button.primary", { type: "submit" }, "Take a profile");
  const onsubmit = async (event) => {
    event.preventDefault();
    const names = Object.fromEntries(Object.entries(fields).map(([name, input]) => [name, input.value.trim()]));
    const asked = { ...names, off_cpu: kind.value, seconds: length.value };
    history.replaceState(null, "", address("profile", asked));
    const [hash, answer] = [location.hash, page.ask("profile", asked)];
    const bar = el("span.meter.timed", null, el("i", { style: { animationDuration: `${asked.seconds}s` } }));
    button.disabled = true;
    fill(result, page.panel("", answer, profileResult, [`Sampling for ${asked.seconds} s`, bar]));
    lastProfile = await answer.then(
      (report) => ({ hash, report }),
      () => lastProfile,
    );
    button.disabled = false;
  };
  const labelled = [
    ["Program", fields.program],
    ["Node", fields.node],
    ["Inside the point", fields.point],
    ["Measure", kind],
    ["For", length],
  ];
  const form = el(
    "form.form",
    { onsubmit },
    labelled.map(([text, input]) => el("label", null, text, input)),
    button,
  );
  return el(
    "section",
    null,
    form,
    hint("It samples the running programs at 99 Hz, needs an admin, and stops if it costs them more than 5%."),
  );
}

export function profileView(page, params) {
  const result = el("div");
  const heading = params.point && pointHeading("profile", params);
  if (saved) {
    const absent = () =>
      el(
        "section",
        null,
        empty("This report has no profile. ", command("ubdiag cluster report --profile 10s"), " takes one."),
      );
    const hasOne = Object.keys(saved.answers).some((key) => key.startsWith('["profile"'));
    return {
      title: "Profile",
      content: hasOne ? page.panel("CPU time of all watched programs", page.ask("profile"), profileResult) : absent(),
    };
  }
  if (lastProfile?.hash === location.hash)
    fill(result, page.panel("", Promise.resolve(lastProfile.report), profileResult));
  return { title: "Profile", content: [heading, profileForm(page, params, result), result] };
}
