// All that happened to a run, in order.
import { h, redraw } from "./dom.js";
import { alertCard, eventCard, findingCard } from "./events.js";
import { nameOf, t } from "./words.js";

export function timelineView() {
  const element = h("div.stack");
  function update(_, { began, relaunches, attempt, ended, state, findings, alerts }) {
    redraw(element, [began, relaunches, ended, findings, alerts], () => {
      const milestone = (time, level, title) => [time, eventCard(level, title, { time })];
      const events = [
        began && milestone(began, "running", t("Started")),
        ...findings.map((finding) => [finding.time, findingCard(finding, { folded: false })]),
        ...alerts.map((alert) => [alert.time, alertCard(alert)]),
        ...relaunches.map((time, index) => milestone(time, "running", t("Restarted: attempt {}", attempt - relaunches.length + index + 1))),
        ended && state !== "failed" && milestone(ended, state, nameOf(state).replace(/^./, (first) => first.toUpperCase())),
      ];
      return events.filter(Boolean).sort(([a], [b]) => a - b).map(([, card]) => card);
    });
  }
  return { element, update };
}
