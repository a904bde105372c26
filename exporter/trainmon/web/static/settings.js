// A run's tags and description, which can be edited, and its settings.
import { put } from "./api.js";
import { h, redraw, table } from "./dom.js";
import { setParams } from "./route.js";
import { t } from "./words.js";

export function settingsView(name) {
  const [tags, description, status, config] = [h("input"), h("textarea", { rows: 3 }), h("span", { role: "status" }), h("section.card")];
  let edited = false;

  async function save(event) {
    event.preventDefault();
    const notes = { tags: tags.value.split(/[,，]/).map((tag) => tag.trim()).filter(Boolean), description: description.value };
    try {
      await put("run/notes", { name }, notes);
      edited = false;
      Object.assign(status, { textContent: t("Saved."), className: "faint" });
      setParams({});
    } catch (error) {
      Object.assign(status, { textContent: error.message, className: "critical" });
    }
  }

  function oninput() {
    edited = true;
    status.textContent = "";
  }

  const form = h("form.card.stack", { onsubmit: save, oninput },
    h("label.stack", {}, t("Tags, with commas between"), tags),
    h("label.stack", {}, t("Description"), description),
    h("div.row", {}, h("button", {}, t("Save")), status));

  function update(_, run) {
    if (!edited) [tags.value, description.value] = [run.tags.join(", "), run.description];
    const rows = Object.entries(run.config).map(([key, value]) => [key, `${value}`]);
    redraw(config, rows, () => (rows.length ? table(null, rows) : h("p.faint", {}, t("No settings are known."))));
  }
  return { element: h("div.stack", {}, form, config), update };
}
