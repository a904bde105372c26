// Silences: the buttons that set one, and the cards of those that stand.
import { send } from "./api.js";
import { actions, h } from "./dom.js";
import { moment } from "./format.js";
import { t } from "./words.js";

const LENGTHS = [[2 * 3600, "2 hours"], [86400, "1 day"], [7 * 86400, "1 week"]];

export function silenceButtons({ labels }) {
  const buttons = LENGTHS.map(([seconds, length]) => [t(length), () => send("POST", "silences", { labels, seconds })]);
  return h("div", { role: "group", "aria-label": t("Silence for") }, h("p.faint", {}, t("Silence for")), actions(...buttons));
}

export const silenceNote = ({ author, end }) => h("p.silenced", {}, t("Silenced by {} until {}", author, moment(end)));

export function silenceCard(silence, now) {
  const { id, matchers, comment, start } = silence;
  return h("article.card.silence", { "data-key": id },
    h("p", {}, matchers.map(([label, operator, value]) => [h("code", {}, `${label}${operator}"${value}"`), " "])),
    silenceNote(silence), start > now && h("p.faint", {}, t("It starts at {}.", moment(start))), comment && h("p.faint", {}, comment),
    actions([t("End the silence"), () => send("DELETE", `silences/${id}`)]));
}
