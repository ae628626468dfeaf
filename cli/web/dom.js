// Elements are made here and never parsed from text, so a name is always shown as it is.

/** Children may be strings, elements, lists of them, or false or null for nothing. */
export function el(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const { style, ...rest } = properties ?? {};
  element.classList.add(...classes);
  Object.assign(element, rest);
  Object.assign(element.style, style);
  element.append(...present(children));
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...present(children));
}

function present(children) {
  return children.flat(Infinity).filter((child) => child !== false && child != null);
}

export function link(href, ...children) {
  return el("a", { href }, children);
}

export function hint(...children) {
  return el("p.hint", null, children);
}

export function empty(...children) {
  return el("p.empty", null, children);
}

export function command(text) {
  return el("code", null, text);
}

export function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

/** `choices` are pairs of a value and its text. */
export function select(ariaLabel, choices, chosen, onChoice) {
  const options = choices.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  return el("select", { ariaLabel, onchange: (event) => onChoice?.(event.target.value) }, options);
}

/** Pairs of a title and a value, side by side. */
export function facts(pairs) {
  const fact = ([title, value]) => el("div", null, el("dt", null, title), el("dd", null, value));
  return el("dl.facts", null, pairs.map(fact));
}

/** Calls `draw` with the element's width, once it has one and whenever that changes. */
export function whenSized(element, draw) {
  let drawn = 0;
  const observer = new ResizeObserver(() => {
    if (drawn && !element.isConnected) observer.disconnect();
    if (!element.clientWidth || element.clientWidth === drawn) return;
    drawn = element.clientWidth;
    draw(drawn);
  });
  observer.observe(element);
  return element;
}

export function showTip(event, title, ...lines) {
  const tip = document.getElementById("tip");
  fill(
    tip,
    el("strong", null, title),
    present(lines).map((line) => el("div", null, line)),
  );
  tip.hidden = false;
  const beside = (at, size, room) => `${Math.max(4, at + size + 20 > room ? at - size - 12 : at + 14)}px`;
  tip.style.left = beside(event.clientX, tip.offsetWidth, innerWidth);
  tip.style.top = beside(event.clientY, tip.offsetHeight, innerHeight);
}

export function hideTip() {
  document.getElementById("tip").hidden = true;
}
