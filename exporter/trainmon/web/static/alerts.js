// The right column: what needs attention now.
import { h, redraw } from "./dom.js";
import { eventCard, noticeCard } from "./events.js";
import { HOT } from "./resources.js";
import { silenceCard } from "./silences.js";
import { t } from "./words.js";

const MAX_SHOWN = 50;

export function drawAlerts(parent, { findings, alerts, silences, problems, gpus, time }) {
  const told = (gpu) => alerts.some((alert) => alert.gpu === gpu.uuid && alert.name === "GpuTemperatureHigh");
  const ofGpus = gpus.flatMap((gpu) => {
    if (!gpu.up) return t("GPU {} does not answer", gpu.index);
    return gpu.temperature > HOT && !told(gpu) ? t("GPU {} is at {} °C", gpu.index, gpu.temperature) : [];
  });
  const urgentFirst = [...findings, ...alerts].sort((a, b) => (b.severity === "critical") - (a.severity === "critical") || b.time - a.time);
  redraw(parent, [ofGpus, urgentFirst.slice(0, MAX_SHOWN), problems, silences, silences?.map(({ start }) => start > time)], ([, events]) => {
    const cards = [
      ...ofGpus.map((text) => eventCard("critical", text, {})),
      ...events.map((event) => noticeCard(event, { folded: true, canSilence: silences != null })),
      ...problems.map(({ source, message }) => eventCard("warning", t("The exporter: {}", source), {}, h("p", {}, message))),
    ];
    return [
      h("h2", {}, t("Alerts")), h("div.stack", {}, cards.length ? cards : h("p.faint", {}, t("All is quiet."))),
      silences?.length > 0 && [h("h2.later", {}, t("Silences")), h("div.stack", {}, silences.map((each) => silenceCard(each, time)))],
    ];
  });
  return ofGpus.length + urgentFirst.filter((event) => event.severity === "critical").length;
}
