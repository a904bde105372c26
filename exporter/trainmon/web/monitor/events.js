// A finding or an alert as a card, for the timeline and the column of live alerts.
import { h, withCode } from "./dom.js";
import { moment, whole, worded } from "./format.js";
import { runLink } from "./route.js";
import { nameOf, t } from "./words.js";

export function eventCard(level, title, { time, step, run }, ...body) {
  const when = [time && moment(time), step != null && t("step {}", whole(step))].filter(Boolean).join(" · ");
  const link = run && h("p", {}, h("a", { href: runLink(run, "timeline"), "data-key": `${run} ${title}` }, run));
  return h(`article.card.event.${level}`, {}, h("h2", {}, title), link, when && h("p.faint", {}, when), body);
}

export function findingCard(finding, { folded }) {
  const { message, action, advice } = worded(finding);
  const more = [finding.evidence && h("pre", {}, finding.evidence), advice.length > 0 && h("ol", {}, advice.map((each) => h("li", {}, withCode(each))))];
  const ongoing = !folded && finding.active && finding.kind !== "failure" ? ` (${t("ongoing")})` : "";
  const summary = h("summary", { "data-key": `${finding.run} ${finding.kind}` }, t("Evidence and advice"));
  const details = folded && more.some(Boolean) ? h("details", {}, summary, more) : more;
  return eventCard(finding.severity, nameOf(finding.kind) + ongoing, finding, h("p", {}, message), action && h("p", {}, h("b", {}, withCode(action))), details);
}

export function alertCard(alert) {
  const level = ["warning", "info"].includes(alert.severity) ? alert.severity : "critical";
  return eventCard(level, alert.name, { time: alert.time }, h("p", {}, alert.message));
}
