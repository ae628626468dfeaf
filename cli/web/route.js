import { pointName } from "./units.js";

// All that a view depends on is in the address, as in #/point?program=kv&point=Store.Read&last=15m

const SHARED_KEYS = ["last", "from", "to", "label"];

export function currentRoute() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/s);
  return { view: path || "overview", params: Object.fromEntries(new URLSearchParams(query)) };
}

/** The time range and the label, which every view keeps. */
export function sharedParams() {
  return Object.fromEntries(Object.entries(currentRoute().params).filter(([key]) => SHARED_KEYS.includes(key)));
}

export function queryString(params) {
  return new URLSearchParams(Object.entries(params).filter(([, value]) => value)).toString();
}

export function address(view, params) {
  const query = queryString({ ...sharedParams(), ...params });
  return `#/${view}${query ? "?" : ""}${query}`;
}

export function pointAddress(view, row, node) {
  return address(view, { program: row.program, point: pointName(row), node });
}

export function nodeAddress(node) {
  return address("node", { node });
}

export function changeParams(changes) {
  const { view, params } = currentRoute();
  location.hash = address(view, { ...params, ...changes });
}

export function zoomTo(fromSecond, toSecond) {
  const [from, to] = [fromSecond, toSecond].map((second) => new Date(second * 1000).toISOString().replace(".000", ""));
  changeParams({ last: "", from, to });
}
