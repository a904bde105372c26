// Reads panels and their data frames from standard input, and prints what Grafana's own code makes of them.
const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const { window } = new (require("jsdom").JSDOM)("", { url: "http://localhost/" });
Object.assign(globalThis, { window, document: window.document, localStorage: window.localStorage });
globalThis.navigator ??= window.navigator;
const grafana = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

const PIXELS_A_COLUMN = 1400 / 24; // This is a laptop's screen.
const theme = grafana.createTheme();
const replaceVariables = (text) => text;

// All of @grafana/ui would need a browser. Its table's sorting and widths need only their own two files.
const table = vm.createContext({ ...grafana, Intl, navigator, memoize: (each) => each, TableCellDisplayMode: {}, BarGaugeDisplayMode: {}, TableCellBackgroundDisplayMode: {} });
for (const name of ["constants", "utils"]) {
  const file = path.join(process.env.NODE_PATH, `../package/dist/esm/components/Table/TableNG/${name}.mjs`);
  vm.runInContext(fs.readFileSync(file, "utf8").replace(/^(import|export) .*$/gm, ""), table);
}

// Grafana's application fills these two registries as it starts.
grafana.standardTransformersRegistry.setInit(() =>
  [...new Map(Object.values(grafana.standardTransformers).map((each) => [each.id, each])).values()].map((each) => ({
    id: each.id,
    name: each.name,
    transformation: async () => each,
  })),
);
const property = (id) => ({
  id,
  path: id.replace("custom.", ""),
  isCustom: id.startsWith("custom."),
  process: (value) => value,
  shouldApply: (field) => field.type !== "time" || id === "noValue",
});
const PROPERTIES = "unit decimals min max noValue mappings thresholds color custom.width custom.minWidth custom.wrapText";
const fieldConfigRegistry = new grafana.FieldConfigOptionsRegistry(() => PROPERTIES.split(" ").map(property));

function colourName(colour) {
  const names = ["green", "orange", "red", "dark-red", "blue"];
  return names.find((name) => theme.visualization.getColorByName(name) === colour) ?? colour;
}

const shown = (display) => ({ text: grafana.formattedValueToString(display), colour: colourName(display.color) });

const READERS = {
  stat(panel, data) {
    const options = { data, fieldConfig: panel.fieldConfig, reduceOptions: panel.options.reduceOptions, replaceVariables, theme };
    return grafana.getFieldDisplayValues(options).map(({ display }) => ({ name: display.title, ...shown(display) }));
  },
  table(panel, [frame, ...others]) {
    if (others.length) throw new Error(`${panel.title}: its queries were not merged`);
    const fields = frame?.fields ?? [];
    const names = fields.map((field) => field.state?.displayName ?? field.name);
    const rows = Array.from({ length: frame?.length ?? 0 }, (_, row) => Object.fromEntries(fields.map((field, at) => [names[at], field.values[row]])));
    const order = panel.options.sortBy.map((each) => ({ columnKey: each.displayName, direction: each.desc ? "DESC" : "ASC" }));
    const widths = table.computeColWidths(fields, panel.gridPos.w * PIXELS_A_COLUMN);
    return {
      widths: Object.fromEntries(fields.map((field, at) => [names[at], { pixels: widths[at], wraps: !!field.config.custom?.wrapText }])),
      rows: table
        .applySort(rows, fields, order, table.getColumnTypes(fields))
        .map((row) => Object.fromEntries(fields.map((field, at) => [names[at], shown(field.display(row[names[at]]))]))),
    };
  },
  curves(_panel, data) {
    return data.flatMap((frame) =>
      frame.fields.map((field) => ({
        name: grafana.getFieldDisplayName(field, frame, data),
        colour: colourName(grafana.getFieldSeriesColor(field, theme).color),
        texts: field.values.filter((value) => value != null).map((value) => shown(field.display(value)).text),
      })),
    );
  },
};

async function read({ panel, frames }) {
  const transformed = await lastValueFrom(grafana.transformDataFrame(panel.transformations ?? [], frames));
  const data = grafana.applyFieldOverrides({ data: transformed, fieldConfig: panel.fieldConfig, fieldConfigRegistry, replaceVariables, theme });
  grafana.cacheFieldDisplayNames(data);
  return (READERS[panel.type] ?? READERS.curves)(panel, data);
}

// JSON has no NaN, and a dashboard writes the lowest threshold as null.
function revive(key, value) {
  if (key === "samples") return value.map((each) => Number(each.replace("Inf", "Infinity")));
  if (key === "steps") return value.map((step) => ({ ...step, value: step.value ?? -Infinity }));
  return value?.samples ? { ...value, values: value.samples } : value;
}

Promise.all(JSON.parse(fs.readFileSync(0, "utf8"), revive).map(read)).then((all) => console.log(JSON.stringify(all)));
