// Polls the exporter, and shows the view that the address names.
import { drawAlerts } from "./alerts.js";
import { get } from "./api.js";
import { compareView } from "./compare.js";
import { redraw } from "./dom.js";
import { moment } from "./format.js";
import { drawHeader } from "./header.js";
import { homeView } from "./home.js";
import { learnNames } from "./names.js";
import { release } from "./plot.js";
import { rankingView } from "./ranking.js";
import { carryParams, followId, route } from "./route.js";
import { runView } from "./run.js";
import { runList } from "./runs.js";
import { withoutWaiting } from "./undo.js";
import { t } from "./words.js";

const [top, offline, runs, main, alerts] = ["top", "offline", "runs", "view", "alerts"].map((id) => document.getElementById(id));
const HIDDEN_SECONDS = 30; // a tab in the background keeps only its title fresh
const TIMEOUT_SECONDS = 15; // a tunnel that has died may hang rather than refuse
const VIEWS = new Map([["run", runView], ["runs", rankingView], ["compare", compareView]]);
main.replaceChildren();
const host = drawHeader(top, show);
const drawRuns = runList(runs);
let overview, view, viewKey, subject;

function enterView() {
  const { page, name, params } = route();
  const key = JSON.stringify([page, name, params.get("view")]);
  if (key === viewKey) return;
  // A button that has opened the view may have lost the focus already, by being disabled.
  const focused = main.contains(document.activeElement) ? document.activeElement.dataset.key : viewKey && document.activeElement === document.body;
  const opened = viewKey && JSON.stringify([page, name]) !== subject;
  subject = JSON.stringify([page, name]);
  document.body.dataset.page = page;
  view = (VIEWS.get(page) ?? homeView)(name, params.get("view"));
  viewKey = key;
  release(main);
  main.replaceChildren(view.element);
  if (focused) ([...main.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focused) ?? main).focus({ preventScroll: true });
  // On a phone it is the window that scrolls, and a tick must not take the list away from under the finger.
  if (opened) for (const each of page === "compare" ? [main] : [main, window]) each.scrollTo(0, 0);
}

/** One update of a view at a time, so that an old answer cannot overwrite a newer one. */
async function show() {
  carryParams();
  if (!overview) return;
  followId(overview.runs);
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
    overview = withoutWaiting(await get("overview", {}, { seconds: TIMEOUT_SECONDS }));
    if (document.body.matches(".stale")) offline.hidden = true;
    document.body.classList.remove("stale");
    redraw(host, overview.host);
    learnNames(overview.runs);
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
