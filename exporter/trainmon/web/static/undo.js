// Delete and Dismiss show at once, but reach the exporter only after a while, so that a slip can be undone.
import { get } from "./api.js";
import { h } from "./dom.js";
import { t } from "./words.js";

const SECONDS = 10;
const waiting = new Set();
const changed = () => dispatchEvent(new Event("changed"));

/** Each of `keys` is a run's id, or a `troubleKey`. They are hidden until the request has been answered. */
export function undoably(text, keys, [method, path, content], onDone = () => {}) {
  const undo = h("button", { onclick: close }, t("Undo"));
  const note = h("div.card.row", {}, h("span", {}, text), undo);
  const [change, timer] = [{ keys: new Set(keys), commit }, setTimeout(commit, 1000 * SECONDS)];
  function close() {
    clearTimeout(timer);
    waiting.delete(change);
    note.remove();
    changed();
  }
  async function commit() {
    clearTimeout(timer);
    undo.disabled = true;
    const body = JSON.stringify(content);
    try {
      await get(path, {}, { method, body, keepalive: body.length < 60000 }); // A browser keeps no more alive.
      onDone();
      close();
    } catch (error) {
      waiting.delete(change);
      note.replaceChildren(h("span.critical", {}, error.message), h("button", { onclick: close }, t("Close")));
      changed();
    }
  }
  waiting.add(change);
  document.getElementById("undo").append(note);
  changed();
}

export const troubleKey = ({ id, kind, raised }) => `${id} ${kind} ${raised}`;

export function withoutWaiting(overview) {
  const stays = (key) => ![...waiting].some(({ keys }) => keys.has(key));
  const cards = overview.troubles.map((card) => ({ ...card, runs: card.runs.filter((each) => stays(each.id) && stays(troubleKey(each))) }));
  const alerted = new Set(cards.flatMap(({ runs }) => runs.map(({ id }) => id)));
  const runs = overview.runs.filter(({ id }) => stays(id)).map((run) => ({ ...run, alerted: alerted.has(run.id) }));
  return { ...overview, runs, troubles: cards.filter(({ runs }) => runs.length) };
}

addEventListener("pagehide", () => waiting.forEach(({ commit }) => commit()));
