// Elements are built from nodes and strings only, so that a name or a log line can never become markup.

/** `h("a.class", {href, onclick}, ...children)` */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role" || name === "list") value && element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...shown(children));
  return element;
}

const shown = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const drawn = new WeakMap();

/** Redraws only when `data` has changed, and keeps the focus and what was unfolded, by `data-key`. */
export function redraw(parent, data, build) {
  const signature = JSON.stringify(data);
  if (drawn.get(parent) === signature) return;
  drawn.set(parent, signature);
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  const unfolded = new Set([...parent.querySelectorAll("details[open] > summary")].map((each) => each.dataset.key));
  parent.replaceChildren(...shown([build(data)]));
  for (const each of parent.querySelectorAll("[data-key]")) {
    if (each.dataset.key === focused) each.focus({ preventScroll: true });
    if (unfolded.has(each.dataset.key)) each.parentElement.open = true;
  }
}

/** Advice marks its commands with backticks. */
export const withCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));

export function select(label, options, value, onchange) {
  const choices = options.map(([each, text]) => h("option", { value: each, selected: each === value }, text));
  return h("select", { "aria-label": label, "data-key": label, onchange: (event) => onchange(event.target.value) }, choices);
}

export function bar(share, level = "plain") {
  const filled = h("div");
  filled.style.width = `${Math.min(100, Math.max(0, 100 * share))}%`;
  return h(`div.bar.${level}`, { "aria-hidden": "true" }, filled);
}

/** Each is a label, a value and optionally a class. */
export function figures(items) {
  const known = items.filter(([, value]) => value != null);
  return h("dl.figures", {}, known.map(([label, value, level = ""]) => h("div", {}, h("dt", {}, label), h(`dd.${level}`, {}, value))));
}

export function table(head, rows) {
  const heading = head && h("tr", {}, head.map((cell) => h("th", { scope: "col" }, cell)));
  return h("div.scrolls", {}, h("table", {}, heading, rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell))))));
}
