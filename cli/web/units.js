// Numbers and times as people read them. What was not measured is null, and never reads as zero.

const NOT_MEASURED = "N/A";

function scaled(value, base, names) {
  if (value == null) return NOT_MEASURED;
  // A value that would round up to the base takes the next unit.
  const size = Math.max(Math.abs(value) * 1.0005, 1);
  const step = Math.min(Math.floor(Math.log(size) / Math.log(base)), names.length - 1);
  const part = value / base ** step;
  return `${step === 0 || part >= 1000 ? Math.round(part) : Number(part.toPrecision(3))} ${names[step]}`;
}

export function duration(ns) {
  return scaled(ns, 1000, ["ns", "µs", "ms", "s"]);
}

export function bytes(count) {
  return scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
}

export function number(value) {
  if (value == null) return NOT_MEASURED;
  return (Math.abs(value) >= 100 ? Math.round(value) : Number(value.toPrecision(2))).toLocaleString("en", {
    maximumFractionDigits: 8,
  });
}

export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function factor(value) {
  return Number.isFinite(value) ? `${value >= 10 ? number(value) : value.toFixed(1)}×` : NOT_MEASURED;
}

export function percent(share) {
  return Number.isFinite(share) ? `${number(100 * share)}%` : NOT_MEASURED;
}

export function span(ns) {
  if (ns == null) return NOT_MEASURED;
  const lengths = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ];
  const [length, name] = lengths.find(([seconds]) => ns / 1e9 >= 2 * seconds) ?? [1, "s"];
  return `${number(Math.round(ns / 1e9 / length))} ${name}`;
}

export function toSeconds(ns) {
  return Math.round(ns / 1e9);
}

/** In the reader's zone. Swedish dates are ISO 8601. */
export function dateTime(second) {
  return new Date(second * 1000).toLocaleString("sv");
}

export function period(from, to) {
  const [start, end] = [from, to].map(dateTime);
  return `${start} – ${start.slice(0, 10) === end.slice(0, 10) ? end.slice(11) : end}`;
}

export const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;

export function pointName(row) {
  return `${row.module}.${row.point}`;
}
