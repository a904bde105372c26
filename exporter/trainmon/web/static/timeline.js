// All that happened to a run, in order.
import { h, redraw } from "./dom.js";
import { eventCard, noticeCard } from "./events.js";
import { nameOf, t } from "./words.js";

export function timelineView() {
  const element = h("div.stack");
  function update(_, { began, relaunches, attempt, stopped, state, findings, alerts }) {
    redraw(element, [began, relaunches, stopped, findings, alerts], () => {
      const milestone = (time, level, title) => [time, eventCard(level, title, { time })];
      const events = [
        began && milestone(began, "running", t("Started")),
        ...[...findings, ...alerts].map((notice) => [notice.time, noticeCard({ ...notice, run: "" }, { folded: false })]),
        ...relaunches.map((time, index) => milestone(time, "running", t("Restarted: attempt {}", attempt - relaunches.length + index + 1))),
        stopped && state !== "failed" && milestone(stopped, state, nameOf(state).replace(/^./, (first) => first.toUpperCase())),
      ];
      return events.filter(Boolean).sort(([a], [b]) => a - b).map(([, card]) => card);
    });
  }
  return { element, update };
}
