// The right column: what needs attention now.
import { h, redraw } from "./dom.js";
import { alertCard, eventCard, findingCard } from "./events.js";
import { HOT } from "./resources.js";
import { t } from "./words.js";

const MOST = 50;

export function drawAlerts(parent, { findings, alerts, problems, gpus }) {
  const told = alerts.some((alert) => alert.name.startsWith("Gpu"));
  const ofGpus = gpus.flatMap((gpu) => {
    if (!gpu.up) return t("GPU {} does not answer", gpu.index);
    return gpu.temperature > HOT && !told ? t("GPU {} is at {} °C", gpu.index, gpu.temperature) : [];
  });
  const urgentFirst = [...findings, ...alerts].sort((a, b) => (a.severity === "warning") - (b.severity === "warning") || b.time - a.time);
  redraw(parent, [ofGpus, urgentFirst.slice(0, MOST), problems], ([, events]) => {
    const cards = [
      ...ofGpus.map((text) => eventCard("critical", text, {})),
      ...events.map((event) => (event.kind ? findingCard(event, { folded: true }) : alertCard(event))),
      ...problems.map(({ source, message }) => eventCard("warning", t("The exporter: {}", source), {}, h("p", {}, message))),
    ];
    return [h("h2", {}, t("Alerts")), h("div.stack", {}, cards.length ? cards : h("p.faint", {}, t("All is quiet.")))];
  });
  return ofGpus.length + urgentFirst.filter((event) => event.severity !== "warning").length;
}
