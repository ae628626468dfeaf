import { queryString, sharedParams } from "./route.js";

/** Null unless this is a file that `cluster report` wrote. */
export const saved = JSON.parse(document.getElementById("answers").textContent);

/** Neither a coordinator nor the command answers, which may pass. */
export class Outage extends Error {}

function lookUp(topic, params) {
  const key = JSON.stringify([topic, ...["program", "point", "node", "id"].map((name) => params[name] ?? "")]);
  const entry = Object.entries(saved.answers).find(([other]) => JSON.stringify(JSON.parse(other)) === key);
  const answer = entry?.[1] ?? { error: "This is not in the report. 'ubdiag cluster ui' shows every point and node." };
  if (answer.error) throw new Error(answer.error);
  return answer;
}

export async function fetchAnswer(topic, params, signal) {
  if (saved) return lookUp(topic, params);
  const url = `/${location.pathname.split("/")[1]}/api?${queryString({ ...sharedParams(), ...params, topic })}`;
  const response = await fetch(url, { signal, method: topic === "profile" ? "POST" : "GET" }).catch(() => {
    throw new Outage("'ubdiag cluster ui' does not answer. If it was started again, open its new address.");
  });
  if (response.ok) return response.json();
  throw new (response.status === 502 ? Outage : Error)(await response.text());
}
