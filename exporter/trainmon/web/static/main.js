// Polls the exporter, and shows the view that the address names.
import { drawAlerts } from "./alerts.js";
import { get } from "./api.js";
import { compareView } from "./compare.js";
import { moment } from "./format.js";
import { drawHeader } from "./header.js";
import { homeView } from "./home.js";
import { release } from "./plot.js";
import { route } from "./route.js";
import { runView } from "./run.js";
import { runList } from "./runs.js";
import { t } from "./words.js";

const [top, offline, runs, main, alerts] = ["top", "offline", "runs", "view", "alerts"].map((id) => document.getElementById(id));
const HIDDEN_SECONDS = 30; // a tab in the background keeps only its title fresh
const TIMEOUT_SECONDS = 15; // a tunnel that has died may hang rather than refuse
const host = drawHeader(top, show);
const drawRuns = runList(runs);
let overview, view, viewKey, subject;

function enterView() {
  const { page, name, params } = route();
  const key = JSON.stringify([page, name, params.get("view")]);
  if (key === viewKey) return;
  const focused = main.contains(document.activeElement) && document.activeElement.dataset.key;
  const opened = viewKey && JSON.stringify([page, name]) !== subject;
  subject = JSON.stringify([page, name]);
  document.body.dataset.page = page;
  view = page === "run" ? runView(name, params.get("view")) : page === "compare" ? compareView() : homeView();
  viewKey = key;
  release(main);
  main.replaceChildren(view.element);
  [...main.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focused)?.focus();
  if (opened) for (const each of [main, window]) each.scrollTo(0, 0); // on a phone it is the window that scrolls
}

/** One update of a view at a time, so that an old answer cannot overwrite a newer one. */
async function show() {
  if (!overview) return;
  enterView();
  drawRuns(overview.runs);
  const shown = view;
  shown.stale = true;
  if (shown.busy) return;
  shown.busy = true;
  try {
    while (shown.stale && shown === view) {
      shown.stale = false;
      await shown.update(overview);
      if (!document.body.matches(".stale")) offline.hidden = true;
    }
  } catch (error) {
    if (shown === view && !document.body.matches(".stale")) complain(error.message);
  } finally {
    shown.busy = false;
  }
}

function complain(message) {
  Object.assign(offline, { hidden: false, textContent: message });
}

let timer;
async function poll() {
  clearTimeout(timer);
  try {
    overview = await get("overview", {}, { seconds: TIMEOUT_SECONDS });
    document.body.classList.remove("stale");
    host.textContent = overview.host;
    const urgent = drawAlerts(alerts, overview);
    document.title = `${urgent ? `(${urgent}) ` : ""}trainmon · ${overview.host}`;
    if (!document.hidden) show();
  } catch (error) {
    document.body.classList.add("stale");
    document.title = "(?) trainmon";
    complain(`${error.message} ${overview ? t("What is shown is from {}.", moment(overview.time)) : ""}`);
  }
  clearTimeout(timer);
  timer = setTimeout(poll, 1000 * (document.hidden ? HIDDEN_SECONDS : Math.min(10, Math.max(1, overview?.interval ?? 3))));
}

addEventListener("hashchange", show);
addEventListener("changed", poll);
document.addEventListener("visibilitychange", poll);
poll();
