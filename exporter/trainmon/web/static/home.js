// The first view: the runs in trouble, a few curves and the host's GPUs, or how to send a first run.
import { get } from "./api.js";
import { Curves, linesOf } from "./curves.js";
import { h, isNew, redraw, table, withCode } from "./dom.js";
import { moment, steps, worded } from "./format.js";
import { labelOf } from "./names.js";
import { release } from "./plot.js";
import { resourcesView } from "./resources.js";
import { linkTo, stateBadge } from "./runs.js";
import { t } from "./words.js";

const GLANCED = 4;
const MAX_TROUBLED = 8;

function firstRun(hasToken) {
  const url = location.origin + location.pathname.replace(/\/monitor$/, "");
  const needed = [url !== "http://127.0.0.1:9400" && ["TRAINMON_URL", url], hasToken && ["TRAINMON_TOKEN", "YOUR_TOKEN"]].filter(Boolean);
  const at = needed.map(([name, value]) => `export ${name}=${value}\n`).join("");
  const variable = at && `import os\n${needed.map(([name, value]) => `os.environ["${name}"] = "${value}"\n`).join("")}`;
  const ways = [
    ["Watch a job that already runs", `${at}trainmon watch PID`, "Your own jobs that hold a GPU and write a loss to a file appear here by themselves."],
    ["Watch a command, with no change to its code", `${at}trainmon run -- python train.py`],
    ["Report from your training loop", `${variable}import trainmon\n\nwith trainmon.init(run="first") as run:\n    for step in range(100):\n        run.log({"loss": 1 / (1 + step)}, step=step)`],
    ["Read the logs that you have", "trainmon inspect ./output", "To follow them on this page, stop this exporter and start it again with `--logdir ./output`. Under compose, set TRAINMON_LOGDIR in .env."],
    ["Or look around with a demo", "trainmon demo", "It prints the address of a page of its own."],
  ];
  return [h("h1", {}, t("No runs yet")),
    ways.map(([title, code, note]) => [h("p", {}, h("b", {}, t(title))), h("pre", {}, code), note && h("p.faint", {}, withCode(t(note)))])];
}

/** Return each run that has a card, in the cards' order, with the first of its cards. */
function troubled({ runs, troubles }) {
  const [byName, found] = [new Map(runs.map((run) => [run.name, run])), new Map()];
  for (const card of troubles) for (const { run } of card.runs) if (!found.has(run)) found.set(run, [byName.get(run), card]);
  return [...found.values()];
}

function troubleTable(found) {
  const row = ([run, card]) => [
    linkTo(run.name), [stateBadge(run), !run.problem && h("span.faint", {}, ` · ${worded(card).title} (${t("over")})`)],
    steps(run.step, run.total_steps) ?? "–", h("span.faint", {}, moment(card.runs.find((each) => each.run === run.name).raised)),
  ];
  return found.length > 0 && [
    h("h1", {}, t("Runs in trouble ({})", found.length)),
    table(null, found.slice(0, MAX_TROUBLED).map(row), "troubled"),
    found.length > MAX_TROUBLED && h("p", {}, h("a", { href: "#/runs?state=alerted&sort=state" }, t("{} more in the table", found.length - MAX_TROUBLED))),
  ];
}

/** The first curve of a few runs. Those that still train come before those that are over, and troubled ones first. */
function glanceView() {
  const element = h("div.charts");
  let charts = [];
  async function update(runs) {
    const isOver = (run) => ["finished", "failed", "ended"].includes(run.state);
    const names = [...new Set(runs)].filter((run) => run.loss != null).sort((a, b) => isOver(a) - isOver(b)).slice(0, GLANCED).map((run) => run.name);
    const details = await Promise.all(names.map((name) => get("run", { name })));
    if (isNew(element, details.map(({ name, roles }) => [name, labelOf(name), roles.reward]))) {
      release(element);
      charts = details.map(({ name, roles }) => new Curves(t(roles.reward ? "Reward" : "Loss"), { corner: linkTo(name), fixed: true }));
      element.replaceChildren(...charts.map((chart) => chart.element));
    }
    const tagsOf = ({ reward, loss, eval_loss: evaluation }) => (reward ? [reward] : [loss, evaluation].filter(Boolean));
    await Promise.all(details.map((run, index) => charts[index].show(linesOf(run, tagsOf(run.roles)), run.findings)));
  }
  return { element, update };
}

export function homeView() {
  const [help, trouble, glance, resources] = [h("section.card.ways"), h("section.card"), glanceView(), resourcesView()];
  return {
    element: h("div.stack", {}, help, trouble, glance.element, h("h1", {}, t("Resources")), resources.element),
    update(overview) {
      help.hidden = overview.runs.length > 0;
      redraw(help, overview.has_token, firstRun);
      const found = troubled(overview);
      redraw(trouble, [found.length, found.slice(0, MAX_TROUBLED).map(([run, card]) => [run, labelOf(run.name), card.title])], () => troubleTable(found));
      return Promise.all([glance.update([...found.map(([run]) => run), ...overview.runs]), resources.update(overview)]);
    },
  };
}
