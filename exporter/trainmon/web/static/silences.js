// Silences: the buttons that set one, and the cards of those that stand.
import { get } from "./api.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { t } from "./words.js";

const LENGTHS = [[2 * 3600, "2 hours"], [86400, "1 day"], [7 * 86400, "1 week"]];

/** A failure is shown beside the button, and a success makes the page poll at once. */
function actions(...buttons) {
  const fault = h("p.critical", { role: "alert" });
  const element = h("div", {}, h("div.row.actions", {}, buttons.map(([text, key, path, options]) => h("button", {
    "data-key": key,
    async onclick() {
      const all = [...element.querySelectorAll("button")];
      for (const each of all) each.disabled = true;
      try {
        await get(path, {}, options);
        fault.textContent = "";
        dispatchEvent(new Event("changed"));
      } catch (error) {
        fault.textContent = error.message;
      }
      for (const each of all) each.disabled = false;
    },
  }, text))), fault);
  return element;
}

export function silenceButtons({ labels }) {
  const buttons = LENGTHS.map(([seconds, length]) => {
    const body = JSON.stringify({ labels, seconds });
    return [t(length), body, "silences", { method: "POST", body }];
  });
  return h("div", { role: "group", "aria-label": t("Silence for") }, h("p.faint", {}, t("Silence for")), actions(...buttons));
}

export const silenceNote = ({ author, end }) => h("p.silenced", {}, t("Silenced by {} until {}", author, moment(end)));

export function silenceCard(silence, now) {
  const { id, matchers, comment, start } = silence;
  return h("article.card.silence", {},
    h("p", {}, matchers.map(([label, operator, value]) => [h("code", {}, `${label}${operator}"${value}"`), " "])),
    silenceNote(silence), start > now && h("p.faint", {}, t("It starts at {}.", moment(start))), comment && h("p.faint", {}, comment),
    actions([t("End the silence"), id, `silences/${id}`, { method: "DELETE" }]));
}
