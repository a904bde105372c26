// The right column: what needs attention now, and what went wrong and has not been dismissed.
import { actions, h, redraw } from "./dom.js";
import { eventCard, noticeCard } from "./events.js";
import { labelOf } from "./names.js";
import { HOT } from "./resources.js";
import { namesOf } from "./runs.js";
import { silenceCard } from "./silences.js";
import { troubleKey, undoably } from "./undo.js";
import { language, t } from "./words.js";

const MAX_SHOWN = 50;

const dismiss = (seen) => undoably(t("Dismissed: {}", namesOf(seen.map(({ run }) => run), 3)), seen.map(troubleKey), ["POST", "dismiss", seen]);
const dismissal = (text, troubles) => actions([t(text), () => dismiss(troubles.flatMap(({ runs }) => runs))]);
const countOf = (events) => events.reduce((sum, { runs }) => sum + (runs?.length ?? 1), 0);

/** Return how many things are critical. */
export function drawAlerts(parent, { troubles, alerts, silences, problems, gpus, time, needs_login }) {
  const told = (gpu) => alerts.some((alert) => alert.gpu === gpu.uuid && alert.name === "GpuTemperatureHigh");
  const ofGpus = gpus.flatMap((gpu) => {
    if (gpu.needs) return t(gpu.needs === "reset" ? "GPU {} has failed, and needs a reset" : "GPU {} has failed, and the host needs a reboot", gpu.index);
    if (!gpu.up) return t("GPU {} does not answer", gpu.index);
    return gpu.temperature > HOT && !told(gpu) ? t("GPU {} is at {} °C", gpu.index, gpu.temperature) : [];
  });
  const past = troubles.filter(({ live }) => !live);
  // The sort keeps the order within a severity, so what can still be saved stays ahead of what is over.
  const events = [...troubles.filter(({ live }) => live), ...alerts, ...past].sort((a, b) => (b.severity === "critical") - (a.severity === "critical"));
  const labels = events.flatMap(({ runs = [] }) => runs.map(({ run }) => labelOf(run)));
  redraw(parent, [ofGpus, events, labels, problems, needs_login, silences, silences?.map(({ start }) => start > time)], () => {
    const card = (event) => noticeCard(event, { folded: true, canSilence: silences != null, footer: past.includes(event) && dismissal("Dismiss", [event]) });
    const cards = [
      ...ofGpus.map((text) => eventCard("critical", text, {})),
      ...(needs_login ? [eventCard("warning", t("Runs of several users are here"), {}, h("p", {}, h("a", { href: "api/login" }, t("Log in to see their output and their alerts."))))] : []),
      ...events.slice(0, MAX_SHOWN).map(card),
      ...problems.map((each) => eventCard("warning", t("The exporter: {}", each.source), {}, h("p", {}, each[language] ?? each.message))),
    ];
    const count = ofGpus.length + countOf(events) + problems.length;
    return [
      h("div.row.heading", {}, h("h2", {}, t("Alerts"), count > 0 && ` (${count})`), past.length > 1 && h("div.push", {}, dismissal("Dismiss all", past))),
      h("div.stack", {}, cards.length ? cards : h("p.faint", {}, t("All is quiet.")), events.length > MAX_SHOWN && h("p.faint", {}, t("{} more", countOf(events.slice(MAX_SHOWN))))),
      silences?.length > 0 && [h("h2.later", {}, t("Silences")), h("div.stack", {}, silences.map((each) => silenceCard(each, time)))],
    ];
  });
  return ofGpus.length + countOf(events.filter((event) => event.severity === "critical"));
}
