// The first view: a few runs' losses and the host's GPUs, and how to send a run while there is none.
import { get } from "./api.js";
import { Curves, linesOf } from "./curves.js";
import { h, redraw } from "./dom.js";
import { release } from "./plot.js";
import { resourcesView } from "./resources.js";
import { linkTo } from "./runs.js";
import { t } from "./words.js";

const GLANCED = 4;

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

/** The loss of the first runs in the list, which are the live ones and then the latest. */
function glanceView() {
  const element = h("div.charts");
  let charts = [];
  async function update(overview) {
    const names = overview.runs.filter((run) => run.loss != null).slice(0, GLANCED).map((run) => run.name);
    redraw(element, names, () => {
      release(element);
      charts = names.map((name) => new Curves(t("Loss"), { corner: linkTo(name, "glance"), fixed: true }));
      return charts.map((chart) => chart.element);
    });
    await Promise.all(charts.map(async (chart, index) => {
      const run = await get("run", { name: names[index] });
      await chart.show(linesOf(run, [run.roles.loss, run.roles.eval_loss].filter(Boolean)), run.findings);
    }));
  }
  return { element, update };
}

export function homeView() {
  const [help, glance, resources] = [firstRun(), glanceView(), resourcesView()];
  return {
    element: h("div.stack", {}, help, glance.element, h("h1", {}, t("Resources")), resources.element),
    update(overview) {
      help.hidden = overview.runs.length > 0;
      return Promise.all([glance.update(overview), resources.update(overview)]);
    },
  };
}
