import { queryString, sharedParams } from "./route.js";

/** Null unless this is a file that `cluster report` wrote. */
export const saved = JSON.parse(document.getElementById("answers").textContent);

/** Neither a coordinator nor the command answers, which may pass. */
export class Outage extends Error {}

/** By keys that are spelled as this page would. */
const savedAnswers = new Map(
  Object.entries(saved?.answers ?? {}).map(([key, answer]) => [JSON.stringify(JSON.parse(key)), answer]),
);

function lookUp(topic, { program = "", point = "", node = "", id = "" }) {
  const [exact, ofAllNodes] = [node, ""].map((name) =>
    savedAnswers.get(JSON.stringify([topic, program, point, name, id])),
  );
  const wider = point &&
    ofAllNodes && { ...ofAllNodes, notes: [`This is of all nodes: the report does not have ${node} alone.`] };
  const answer = exact ||
    wider || { error: "This is not in the report. 'ubdiag cluster ui' shows every point and node." };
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
