import { el, fill, hideTip, hint, showTip } from "./dom.js";
import { percent } from "./units.js";

const FRAME_HEIGHT = 19;
/** Of the graph's width. Zooming in shows what is narrower. */
const NARROWEST_FRAME = 0.002;

function callTree(stacks) {
  const root = { name: "all", weight: 0, children: new Map() };
  for (const { stack, weight } of stacks) {
    let frame = root;
    root.weight += weight;
    for (const name of stack.toReversed()) {
      if (!frame.children.has(name)) frame.children.set(name, { name, weight: 0, children: new Map(), parent: frame });
      frame = frame.children.get(name);
      frame.weight += weight;
    }
  }
  return root;
}

function hueOf(name) {
  return 12 + ([...name].reduce((hash, letter) => (hash * 31 + letter.codePointAt(0)) % 9973, 0) % 36);
}

/** Each of `stacks` has its function names, innermost first, and a weight. Callers are on top. */
export function flameGraph(stacks, format) {
  const [root, graph] = [callTree(stacks), el("div.flame", { onmouseleave: hideTip })];
  const box = (frame, depth, left, width) => {
    const style = { top: `${depth * FRAME_HEIGHT}px`, left: `${100 * left}%`, width: `${100 * width}%` };
    const onmousemove = (event) =>
      showTip(event, frame.name, `${format(frame.weight)}, ${percent(frame.weight / root.weight)} of all`);
    const button = el(
      "button",
      { style, onmousemove, onclick: () => zoom(frame), ariaLabel: frame.name },
      width > 0.02 && frame.name,
    );
    button.style.setProperty("--hue", hueOf(frame.name));
    return button;
  };
  function zoom(focus) {
    const callers = [];
    for (let frame = focus.parent; frame; frame = frame.parent) callers.unshift(frame);
    const boxes = callers.map((frame, depth) => Object.assign(box(frame, depth, 0, 1), { className: "caller" }));
    let deepest = 0;
    const place = (frame, depth, left) => {
      if (frame.weight / focus.weight < NARROWEST_FRAME) return;
      boxes.push(box(frame, depth, left, frame.weight / focus.weight));
      deepest = Math.max(deepest, depth);
      let next = left;
      for (const child of [...frame.children.values()].sort((a, b) => b.weight - a.weight)) {
        place(child, depth + 1, next);
        next += child.weight / focus.weight;
      }
    };
    place(focus, callers.length, 0);
    graph.style.height = `${(deepest + 1) * FRAME_HEIGHT}px`;
    fill(graph, boxes);
  }
  zoom(root);
  return [hint("Callers are above their callees. Click a frame to zoom in, and one above it to zoom out."), graph];
}
