// Long names, shortened where they agree with their like, and what the page calls each run.

const LONGEST = 44;
const LONGEST_LEAF = 36; // It leaves room for a folder, so that a row of the table is one line.
const KEPT_HEAD = 10;
const PART = /[a-z]{0,12}\d{1,12}(?:\.\d+)?(?:e[-+]?\d+)?|[a-z]{1,12}|./giu;

function withoutMiddle(name, most) {
  const letters = [...name];
  return letters.length > most ? `${letters.slice(0, most / 2).join("")}…${letters.slice(1 - most / 2).join("")}` : name;
}

/** Return each name's short form. No two are alike, so a name stays long if it must. */
export function shortNames(names, most = LONGEST) {
  const families = new Map();
  for (const name of new Set(names)) {
    const parts = name.match(PART) ?? [];
    const family = parts[0]?.replace(/\d.*/, "");
    if (!families.has(family)) families.set(family, []);
    families.get(family).push([name, parts]);
  }
  const short = new Map();
  for (const family of families.values()) {
    const holders = new Map();
    for (const [, parts] of family) for (const part of new Set(parts)) holders.set(part, (holders.get(part) ?? 0) + 1);
    for (const [name, parts] of family) {
      short.set(name, family.length > 1 ? elided(parts, (part) => holders.get(part) === family.length, most) : withoutMiddle(name, most));
    }
  }
  const users = new Map();
  for (const each of short.values()) users.set(each, (users.get(each) ?? 0) + 1);
  return new Map([...short].map(([name, each]) => [name, users.get(each) > 1 ? name : each]));
}

/** Leave out the longest stretches of common parts until the name fits. */
function elided(parts, isCommon, most) {
  const differs = parts.map((part) => !isCommon(part));
  // In `seed_3`, the word before a bare number says what it is.
  const kept = parts.map((_, at) => differs[at] || [1, 2].some((ahead) => differs[at + ahead] && /^\d/.test(parts[at + ahead])));
  const stretches = [];
  parts.forEach((part, at) => (kept[at] === kept[at - 1] ? (stretches.at(-1).text += part) : stretches.push({ text: part, common: !kept[at] })));
  const length = (text) => [...text].length;
  for (const stretch of stretches.filter(({ common }) => common).sort((a, b) => b.text.length - a.text.length)) {
    const head = stretch === stretches[0] ? [...stretch.text].slice(0, KEPT_HEAD).join("") : "";
    if (length(stretches.map(({ text }) => text).join("")) > most && length(stretch.text) > length(head) + 3) stretch.text = `${head}…`;
  }
  return stretches.map(({ text }) => text).join("");
}

export const folderOf = (name) => name.slice(0, Math.max(0, name.lastIndexOf("/")));

let [labels, inFolder, known] = [new Map(), new Map(), ""];

export function learnNames(runs) {
  const titled = runs.filter((run) => run.title).map((run) => [run.name, run.title]);
  const names = runs.map((run) => run.name);
  if (known === (known = JSON.stringify([names, titled]))) return;
  const own = (name) => name.slice(name.lastIndexOf("/") + 1);
  const [folders, leaves] = [shortNames(names.map(folderOf), LONGEST / 2), shortNames(names.map(own), LONGEST_LEAF)];
  const whole = (name) => (name.length <= LONGEST ? name : [folders.get(folderOf(name)), leaves.get(own(name))].filter(Boolean).join("/"));
  labels = new Map([...names.map((name) => [name, whole(name)]), ...titled]);
  inFolder = new Map([...names.map((name) => [name, leaves.get(own(name)) || name]), ...titled]);
}

/** Below its folder's heading, a run goes without that part of its name. */
export const labelOf = (name, { grouped = false } = {}) => (grouped ? inFolder : labels).get(name) ?? withoutMiddle(name, LONGEST);
