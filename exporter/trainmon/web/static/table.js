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

function draw({ count, columns, choices, scores, rows, ranged, descending, without_settings: unknown, more_settings: more }, query, selection) {
  const tick = (label, names) => selection && tickBox(label, label, names.every((name) => selection.has(name)), (ticked) => selection.set(names, ticked));
  const titles = shortNames(columns.map(nameIn), 28);
  const score = scores.length === 1 ? t("Best {}", scores[0].tag) : t("Best score");
  const first = [["state", t("State")], scores.length > 0 && ["score", score]].filter(Boolean);
  const last = [["loss", t("Last loss")], ["step", t("Step")], ["updated", t("Last progress")]];
  const head = (key, title, ...more) => heading(key, title, query, descending, ...more);
  const heads = [
    head("name", t("Run"), tick(t("Tick all"), query.runs)),
    first.map((each) => head(...each)),
    columns.map((key) => head(key, titles.get(nameIn(key)), null, [whichValue(key, ranged, query), hideButton(key, query)])),
    last.map((each) => head(...each)),
  ];
  const formats = columns.map((key, at) => (key.startsWith("setting:") ? shortener : formatFor)(rows.map(({ cells }) => cells[at])));
  const [asScore, asLoss] = ["score", "loss"].map((key) => formatFor(rows.map((row) => row[key])));
  const body = rows.map((row, index) => {
    const folder = folderOf(row.name);
    const opens = query.by_folder && (index === 0 || folder !== folderOf(rows[index - 1].name));
    const members = opens && query.runs.filter((name) => folderOf(name) === folder);
    const cell = (value, at) => h("td", { title: `${value ?? ""}` }, formats[at](value));
    const mark = row.best && h("b.mark", {}, t("best"));
    return [
      opens && h("tr.folder", { "data-key": `${folder}/` },
        h("th", { scope: "rowgroup" }, h("div.lead", {}, tick(t("Tick {}", `${folder}/`), members), h("span.name", {}, `${folder || t("No folder")} (${members.length})`))),
        h("td", { colSpan: first.length + columns.length + last.length })),
      h(`tr.${row.best ? "best" : ""}`, { "data-key": row.name },
        h("th", { scope: "row" }, h("div.lead", {}, tick(t("Tick {}", row.name), [row.name]), h("span", {}, linkTo(row.name, "", { grouped: query.by_folder }), " ", tagBadges(row.tags)))),
        h("td.wraps", {}, stateBadge(["pruned", "stopped"].includes(row.result) ? { ...row, state: row.result } : row)),
        scores.length > 0 && h("td", {}, asScore(row.score), row.score != null && mark, scores.length > 1 && row.score != null && h("small.faint", {}, ` ${row.score_tag}`)),
        row.cells.map(cell),
        h("td", {}, asLoss(row.loss), row.score == null && mark), h("td", {}, steps(row.step, row.total_steps) ?? "–"),
        h("td.faint", {}, row.updated ? moment(row.updated) : "–")),
    ];
  });
  const options = choices.map((key) => [key, `${t(key.startsWith("metric:") ? "Metric" : "Setting")}: ${nameIn(key)}`]);
  const add = (key) => setParams({ column: [...query.columns, key], hide: query.hidden.filter((each) => each !== key) });
  return [
    h("div.row", {},
      [t("Runs: {}", count), more > 0 && t("{} more settings differ.", more), unknown > 0 && count > 1 && t("The settings of {} runs are not known.", unknown)].map((text) => text && h("span.faint", {}, text)),
      h("span.push", {}, options.length > 0 && columnAdder(options, add))),
    h("div.scrolls.ranked", {}, h("table.ranking", {}, h("thead", {}, h("tr", {}, heads)), h("tbody", {}, body))),
    count > rows.length && h("div", {}, h("button", { onclick: () => setParams({ rows: rows.length + 2 * PAGE }) }, t("Show more ({} left)", count - rows.length))),
  ];
}

/** Arrow keys change a closed list at each press, so by keyboard only Enter adds the column. */
function columnAdder(options, add) {
  const chosen = ({ target }) => target.value && !target.byKey && add(target.value);
  return h("select", {
    "aria-label": t("Add a column"), "data-key": "add", onchange: chosen,
    onpointerdown: ({ currentTarget }) => (currentTarget.byKey = false),
    onkeydown: (event) => (event.target.byKey = event.key !== "Enter") || chosen(event),
  }, [["", t("Add a column")], ...options].map(([value, text]) => h("option", { value, selected: !value }, text)));
}

/** A metric's column says whether it has the last value. That of an evaluation can have the lowest or the highest. */
function whichValue(key, ranged, { columns, sort }) {
  const name = nameIn(key);
  if (key.startsWith("setting:")) return null;
  if (!ranged.includes(name)) return h("small.faint", {}, t("last"));
  const kinds = [["metric", "last"], ["min", "lowest"], ["max", "highest"]].map(([kind, word]) => [`${kind}:${name}`, t(word)]);
  return select(t("Which value of {}", name), kinds, key, (other) => setParams({ column: columns.map((each) => (each === key ? other : each)), sort: sort === key ? other : sort }));
}

/** A sampled learning rate has 17 digits, which its cell's title keeps. */
function shortener(values) {
  const isFraction = (value) => typeof value === "number" && !Number.isInteger(value);
  const [short, rounded] = [shortNames(values.map(String), 28), formatFor(values.filter(isFraction))];
  return (value) => (value == null ? "–" : isFraction(value) ? rounded(value) : short.get(`${value}`));
}

function heading(key, title, { sort, reverse }, descending, before, after) {
  const chosen = key === sort;
  const button = h("button.plain", { title: key.includes(":") ? nameIn(key) : "", onclick: () => setParams({ sort: key, reverse: chosen && !reverse ? 1 : null }) }, title);
  return h("th", { scope: "col", "data-key": key, "aria-sort": chosen && (descending ? "descending" : "ascending") }, h("div.lead", {}, before, button, after));
}

const hideButton = (key, { columns, hidden }) => h("button.plain.faint", {
  "aria-label": t("Hide {}", nameIn(key)), title: t("Hide {}", nameIn(key)),
  onclick: () => setParams({ column: columns.filter((each) => each !== key), hide: [...hidden, key] }),
}, "×");
