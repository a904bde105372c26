// A finding or an alert as a card, for the timeline and the column of live alerts.
import { h, withCode } from "./dom.js";
import { moment, whole, worded } from "./format.js";
import { linkTo } from "./runs.js";
import { silenceButtons, silenceNote } from "./silences.js";
import { t } from "./words.js";

const MAX_LINKS = 3;

export function eventCard(level, title, { id, kind, time, step, run, runs = run ? [{ run }] : [] }, ...body) {
  const when = [time && moment(time), step != null && t("step {}", whole(step))].filter(Boolean).join(" · ");
  const links = runs.map((each) => h("p", { "data-key": each.run }, linkTo(each.run, kind === "failure" ? "console" : "timeline")));
  const others = links.length > MAX_LINKS && h("details", { "data-key": "runs" }, h("summary", {}, t("{} more", links.length - MAX_LINKS)), links.slice(MAX_LINKS));
  const count = runs.length > 1 && ` · ${t("{} runs", runs.length)}`;
  return h(`article.card.event.${level}`, { "data-key": id }, h("h2", {}, title, count), links.slice(0, MAX_LINKS), others, when && h("p.faint", {}, when), body);
}

export const numbered = (advice) => advice.length > 0 && h("ol", {}, advice.map((each) => h("li", {}, withCode(each))));

export function noticeCard(notice, { folded, canSilence, footer }) {
  const { kind, title, severity, active, cleared, message, action, evidence, advice, labels, silence } = worded(notice);
  const more = [evidence && h("pre", {}, evidence), numbered(advice)];
  const remark = folded ? cleared != null && kind !== "custom" && t("over") : active && kind !== "failure" && t("ongoing");
  const summary = h("summary", {}, t("Evidence and advice"));
  const details = folded && more.some(Boolean) ? h("details", {}, summary, more) : more;
  // A warning is never sent, so there is nothing to silence.
  const quiet = silence ? silenceNote(silence) : canSilence && labels && severity !== "warning" && silenceButtons(notice);
  return eventCard(severity, remark ? `${title} (${remark})` : title, notice, h("p", {}, message), action && h("p", {}, h("b", {}, withCode(action))), details, quiet, footer);
}
