// The first view: the host's GPUs, and how to send a run while there is none.
import { h } from "./dom.js";
import { resourcesView } from "./resources.js";
import { t } from "./words.js";

function firstRun() {
  const url = location.origin + location.pathname.replace(/\/monitor$/, "");
  const at = url === "http://127.0.0.1:9400" ? "" : `export TRAINMON_URL=${url}\n`;
  const ways = [
    ["Watch a command, with no change to its code", `${at}trainmon run -- python train.py`],
    ["Read the TensorBoard or VisualDL logs that you have", "trainmon serve --logdir ./output"],
    ["Report from your training loop", 'import trainmon\n\nwith trainmon.init(run="first") as run:\n    for step in range(100):\n        run.log({"loss": 1 / (1 + step)}, step=step)'],
    ["Or look around with a demo", "trainmon demo"],
  ];
  return h("section.card", {}, h("h1", {}, t("No runs yet")), h("p.faint", {}, t("Any of these sends the first:")),
    ways.map(([title, code]) => [h("p", {}, h("b", {}, t(title))), h("pre", {}, code)]));
}

export function homeView() {
  const [help, resources] = [firstRun(), resourcesView()];
  return {
    element: h("div.stack", {}, help, h("h1", {}, t("Resources")), resources.element),
    update(overview) {
      help.hidden = overview.runs.length > 0;
      return resources.update(overview);
    },
  };
}
