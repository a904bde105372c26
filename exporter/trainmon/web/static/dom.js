// Elements are built from nodes and strings only, so that a name or a log line can never become markup.

const given = new WeakMap(); // Each element has the properties that it was built with.
const isAttribute = (name) => name.includes("-") || name === "role" || name === "list";

/** `h("a.class", {href, onclick}, ...children)` */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(properties)) {
    if (isAttribute(name)) value && element.setAttribute(name, value);
    else element[name] = value;
  }
  given.set(element, properties);
  element.append(...shown(children));
  return element;
}

const shown = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const drawn = new WeakMap();

/** Return whether `data` differs from what the parent was last drawn from. */
export function isNew(parent, data) {
  const signature = JSON.stringify([data]);
  const changed = drawn.get(parent) !== signature;
  drawn.set(parent, signature);
  return changed;
}

/**
 * Change only what differs, so that the scroll position, selected text, the focus and what was unfolded all stay.
 * The elements that `build` makes may be thrown away, so a handler finds its own through its event.
 */
export function redraw(parent, data, build = (each) => each) {
  if (!isNew(parent, data)) return;
  const focused = parent.contains(document.activeElement) && document.activeElement;
  patchChildren(parent, shown([build(data)]).map((child) => (child instanceof Node ? child : new Text(child))));
  if (focused && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function patchChildren(parent, wanted) {
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const spare = new Map();
  for (const old of parent.childNodes) spare.set(kindOf(old), [...(spare.get(kindOf(old)) ?? []), old]);
  const nodes = wanted.map((node) => patched(spare.get(kindOf(node))?.shift(), node));
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patched(old, node) {
  if (!old) return node;
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  const [before, after] = [given.get(old), given.get(node)];
  for (const { name } of [...old.attributes]) if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of Object.keys({ ...before, ...after })) {
    // What is being typed stays, unless the value that the field should show has changed.
    if (/^(on|checked|selected)/.test(name) || (name === "value" && before.value !== after.value)) old[name] = after[name] ?? null;
  }
  given.set(old, after);
  patchChildren(old, [...node.childNodes]);
  return old;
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

export function table(head, rows, kind = "") {
  const heading = head && h("tr", {}, head.map((cell) => h("th", { scope: "col" }, cell)));
  return h("div.scrolls", {}, h(`table.${kind}`, {}, heading, rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell))))));
}

/** Its label is large enough for a finger. */
export const tickBox = (label, key, checked, onchange) => h("label.tick", { title: label },
  h("input", { type: "checkbox", checked, "aria-label": label, "data-key": key, onchange: (event) => onchange(event.target.checked) }));

/** A row of buttons, each a text and what it does. A failure is shown below them, and a success makes the page poll. */
export function actions(...buttons) {
  const button = ([text, act]) => h("button", {
    type: "button",
    "data-key": text,
    async onclick({ detail, currentTarget: { parentElement: row } }) {
      if (detail > 1) return; // The second half of a double click would hit what has moved into this place.
      for (const each of row.children) each.disabled = true;
      try {
        await act();
        row.nextSibling.textContent = "";
        dispatchEvent(new Event("changed"));
      } catch (error) {
        row.nextSibling.textContent = error.message;
      }
      for (const each of row.children) each.disabled = false;
    },
  }, text);
  return h("div", {}, h("div.row.actions", {}, buttons.filter(Boolean).map(button)), h("p.critical", { role: "alert" }));
}
