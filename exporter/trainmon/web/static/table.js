// Runs side by side, as the exporter has ranked them. The order and the columns are in the address.
import { send } from "./api.js";
import { h, redraw, select, tickBox } from "./dom.js";
import { formatFor, moment, steps } from "./format.js";
import { folderOf, labelOf, shortNames } from "./names.js";
import { route, setParams } from "./route.js";
import { linkTo, stateBadge, tagBadges } from "./runs.js";
import { t } from "./words.js";

const PAGE = 100;
const nameIn = (key) => key.slice(key.indexOf(":") + 1);

/** With a `selection`, rows have tick boxes: `has(name)` tells which are ticked, and `set(names, ticked)` changes that. */
export function runsTable(selection) {
  const element = h("section.card.stack");
  let asked, answer;

  async function update(runs, { grouped = false, settings } = {}) {
    const { params } = route();
    const query = {
      runs: runs.map((run) => run.name), sort: params.get("sort") ?? "score", reverse: params.has("reverse"), by_folder: grouped, settings,
      columns: params.getAll("column"), hidden: params.getAll("hide"), limit: Math.max(1, parseInt(params.get("rows")) || PAGE),
    };
    const question = JSON.stringify([query, runs]);
    if (question !== asked) [answer, asked] = [await send("POST", "table", query), question];
    const ticked = selection && query.runs.filter((name) => selection.has(name));
    redraw(element, [answer, query, ticked, answer.rows.map((row) => labelOf(row.name))], () => runs.length > 0 && draw(answer, query, selection));
  }
  return { element, update };
}

function draw({ count, columns, choices, scores, rows }, query, selection) {
  const tick = (label, names) => selection && tickBox(label, label, names.every((name) => selection.has(name)), (ticked) => selection.set(names, ticked));
  const titles = shortNames(columns.map(nameIn), 28);
  const score = scores.length === 1 ? t("Best {}", scores[0].tag) : t("Best score");
  const own = [["state", t("State")], scores.length > 0 && ["score", score], ["loss", t("Loss")], ["step", t("Step")]].filter(Boolean);
  const heads = [
    heading("name", t("Run"), query, tick(t("Tick all"), query.runs)),
    own.map(([key, title]) => heading(key, title, query)),
    columns.map((key) => heading(key, titles.get(nameIn(key)), query, null, hideButton(key, query))),
    heading("updated", t("Last progress"), query),
  ];
  const formats = columns.map((key, at) => (key.startsWith("metric:") ? formatFor : shortener)(rows.map(({ cells }) => cells[at])));
  const [asScore, asLoss] = ["score", "loss"].map((key) => formatFor(rows.map((row) => row[key])));
  const body = rows.map((row, index) => {
    const folder = folderOf(row.name);
    const opens = query.by_folder && (index === 0 || folder !== folderOf(rows[index - 1].name));
    const members = opens && query.runs.filter((name) => folderOf(name) === folder);
    const cell = (value, at) => h("td", { title: `${value ?? ""}` }, formats[at](value));
    return [
      opens && h("tr.folder", { "data-key": `${folder}/` },
        h("th", { scope: "rowgroup" }, h("div.lead", {}, tick(t("Tick {}", `${folder}/`), members), h("span.name", {}, `${folder || t("No folder")} (${members.length})`))),
        h("td", { colSpan: own.length + columns.length + 1 })),
      h(`tr.${row.best ? "best" : ""}`, { "data-key": row.name },
        h("th", { scope: "row" }, h("div.lead", {}, tick(t("Tick {}", row.name), [row.name]), h("span", {}, linkTo(row.name, "", { grouped: query.by_folder }), " ", tagBadges(row.tags)))),
        h("td.wraps", {}, stateBadge(row)),
        scores.length > 0 && h("td", {}, asScore(row.score), row.best && h("b.mark", {}, t("best")), scores.length > 1 && row.score != null && h("small.faint", {}, ` ${row.score_tag}`)),
        h("td", {}, asLoss(row.loss)), h("td", {}, steps(row.step, row.total_steps) ?? "–"),
        row.cells.map(cell),
        h("td.faint", {}, row.updated ? moment(row.updated) : "–")),
    ];
  });
  const options = choices.map((key) => [key, `${t(key.startsWith("metric:") ? "Metric" : "Setting")}: ${nameIn(key)}`]);
  const add = (key) => setParams({ column: [...query.columns, key], hide: query.hidden.filter((each) => each !== key) });
  return [
    h("div.row", {}, h("span.faint", {}, t("Runs: {}", count)), h("span.push", {}, options.length > 0 && select(t("Add a column"), [["", t("Add a column")], ...options], "", add))),
    h("div.scrolls", {}, h("table.ranking", {}, h("thead", {}, h("tr", {}, heads)), h("tbody", {}, body))),
    count > rows.length && h("div", {}, h("button", { onclick: () => setParams({ rows: rows.length + 2 * PAGE }) }, t("Show more ({} left)", count - rows.length))),
  ];
}

function shortener(values) {
  const short = shortNames(values.map(String), 28);
  return (value) => (value == null ? "–" : short.get(`${value}`));
}

function heading(key, title, { sort, reverse }, before, after) {
  const chosen = key === sort;
  const button = h("button.plain", { title: key.includes(":") ? nameIn(key) : "", onclick: () => setParams({ sort: key, reverse: chosen && !reverse ? 1 : null }) }, title);
  return h("th", { scope: "col", "data-key": key, "aria-sort": chosen && (reverse ? "descending" : "ascending") }, h("div.lead", {}, before, button, after));
}

const hideButton = (key, { columns, hidden }) => h("button.plain.faint", {
  "aria-label": t("Hide {}", nameIn(key)), title: t("Hide {}", nameIn(key)),
  onclick: () => setParams({ column: columns.filter((each) => each !== key), hide: [...hidden, key] }),
}, "×");
