import { el, fill } from "./dom.js";
import { naturalOrder, number } from "./units.js";

const FURTHER_ROWS = 500;

export function textColumn(title, value, cell = value) {
  return { title, value, cell };
}

export function numberColumn(title, value, format = number) {
  return { title, value, cell: (row) => format(value(row)), isNumber: true };
}

/** `share` is from 0 to 1, and `kind` a class of the bar. */
export function meter(share, kind = "plain") {
  return el(
    "span.meter",
    null,
    el(`i.${kind}`, { style: { width: `${100 * Math.max(0, Math.min(1, share || 0))}%` } }),
  );
}

/** It sorts by a click on a header, and a long one can be filtered. What was not measured comes last. */
export function table(columns, rows, sortedBy, firstRows = 50) {
  const state = {
    column: columns.find(({ title }) => title === sortedBy),
    isReversed: false,
    most: firstRows,
    filter: "",
  };
  const body = el("div.scrolls");
  const update = (changes) => {
    Object.assign(state, changes);
    draw();
  };
  const compare = (...pair) => {
    const [a, b] = pair.map(state.column.value);
    if (a == null || b == null) return (a == null) - (b == null);
    return (state.isReversed ? -1 : 1) * (state.column.isNumber ? b - a : naturalOrder(a, b));
  };
  const matches = (row) =>
    columns.some((column) => !column.isNumber && column.value?.(row)?.toLowerCase().includes(state.filter));
  const header = (column) => {
    const onclick = () => update({ column, isReversed: state.column === column && !state.isReversed });
    const ariaSort =
      state.column === column ? (Boolean(column.isNumber) === state.isReversed ? "ascending" : "descending") : null;
    return el(
      column.isNumber ? "th.number" : "th",
      { ariaSort },
      column.value ? el("button", { onclick }, column.title) : column.title,
    );
  };
  const line = (row) =>
    el(
      "tr",
      null,
      columns.map((column) => el(column.isNumber ? "td.number" : "td", null, column.cell(row))),
    );
  function draw() {
    const chosen = rows.filter((row) => !state.filter || matches(row));
    if (state.column) chosen.sort(compare);
    const hidden = chosen.length - state.most;
    fill(
      body,
      el(
        "table",
        null,
        el("thead", null, el("tr", null, columns.map(header))),
        el("tbody", null, chosen.slice(0, state.most).map(line)),
      ),
      chosen.length === 0 && el("p.empty", null, "No row matches."),
      hidden > 0 &&
        el(
          "button.more",
          { onclick: () => update({ most: state.most + FURTHER_ROWS }) },
          `Show more (${number(hidden)} left)`,
        ),
    );
  }
  draw();
  const oninput = (event) => update({ filter: event.target.value.trim().toLowerCase() });
  return [
    rows.length > 15 &&
      el("input.filter", { type: "search", placeholder: "Filter rows", ariaLabel: "Filter rows", oninput }),
    body,
  ];
}
