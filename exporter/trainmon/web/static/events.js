// A finding or an alert as a card, for the timeline and the column of live alerts.
import { h, withCode } from "./dom.js";
import { moment, whole, worded } from "./format.js";
import { linkTo } from "./runs.js";
import { silenceButtons, silenceNote } from "./silences.js";
import { t } from "./words.js";

export function eventCard(level, title, { time, step, run }, ...body) {
  const when = [time && moment(time), step != null && t("step {}", whole(step))].filter(Boolean).join(" · ");
  const link = run && h("p", {}, linkTo(run, title, "timeline"));
  return h(`article.card.event.${level}`, {}, h("h2", {}, title), link, when && h("p.faint", {}, when), body);
}

export const numbered = (advice) => advice.length > 0 && h("ol", {}, advice.map((each) => h("li", {}, withCode(each))));

export function noticeCard(notice, { folded, canSilence }) {
  const { kind, title, run, severity, active, message, action, evidence, advice, labels, silence } = worded(notice);
  const more = [evidence && h("pre", {}, evidence), numbered(advice)];
  const ongoing = !folded && active && kind !== "failure" ? ` (${t("ongoing")})` : "";
  const summary = h("summary", { "data-key": notice.id ?? `${run} ${kind}` }, t("Evidence and advice"));
  const details = folded && more.some(Boolean) ? h("details", {}, summary, more) : more;
  // A warning is never sent, so there is nothing to silence.
  const quiet = silence ? silenceNote(silence) : canSilence && labels && severity !== "warning" && silenceButtons(notice);
  return eventCard(severity, title + ongoing, notice, h("p", {}, message), action && h("p", {}, h("b", {}, withCode(action))), details, quiet);
}
