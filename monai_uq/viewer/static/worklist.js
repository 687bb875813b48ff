// The list of cases or structures. The server filters and sorts it.

import {lesionName} from "./choices.js";
import {$, amount, chance, coalesced, element, interval, json, lowerBound, markOf, request, run, score, swatch, terms} from "./page.js";

const PAGE = 100, MARKS_OF_A_CASE = 3;
const form = $("#query");
let count = PAGE, shown = {rows: [], num_rows: 0}, lastOpened = null;

const query = () => Object.fromEntries(new FormData(form));
const small = text => text && element("small", "", text);

export const addressOf = ({case: name, structure, lesion}) =>
  `#${new URLSearchParams({case: name, ...structure && {structure}, ...lesion && {lesion}})}`;

function sized(one, level) {
  const hasRange = one.size && (one.size.low !== null || one.size.spread);
  return [amount(one.size), " ", one.is_corrected ? element("small", one.size ? "corrected" : "failed", one.size ? "corrected" : "no size") : hasRange && small(interval(one.size, level))];
}

function sizes(row) {
  if (row.structure) return sized(row, row.interval_level);
  const lines = row.structures.map(one => element("div", "", swatch(one.colour), `${one.structure}: `, ...sized(one, row.interval_level)));
  const others = row.num_structures - lines.length;
  return [...lines, others && small(`and ${others} more`)];
}

/** The one state of a row, and then what was said of its parts. */
function marks(row) {
  const others = (row.other_marks ?? []).toSorted((a, b) => (a.mark === "accepted") - (b.mark === "accepted"));
  const lines = others.slice(0, MARKS_OF_A_CASE).map(one =>
    small(`${one.of}: ${[markOf(one).textContent, one.note].filter(Boolean).join(", ")}`));
  return [
    markOf(row), row.mark && !row.is_own_mark && row.structure && small("with its case or a union"),
    small(row.note), ...lines, others.length > lines.length && small(`and ${others.length - lines.length} more`),
  ];
}

function verdict(row) {
  return row.is_corrected ? [element("strong", "corrected", "corrected")] : [element("strong", row.decision, row.decision), small(row.reason)];
}

// By the name that it is sorted by: a column's title and cells. Those that are empty in every row are left out.
const COLUMNS = {
  case: ["Case", row => [Object.assign(element("a", "", row.case), {href: addressOf(row)}), row.drawn && small(`random case ${row.drawn.place}: ${row.drawn.state ? "done" : "to do"}`)]],
  structure: ["Structure", row => row.structure ? [element("div", "", swatch(row.colour), row.structure)] : []],
  lesion: ["Lesion", row => [lesionName(row), row.is_dropped && small("dropped"), row.is_true !== null && small(row.is_true ? "in the truth" : "not in the truth")]],
  decision: ["Verdict", verdict],
  suspicion: ["Suspicion", row => [score(row.suspicion)]],
  findings: ["Findings", row => [row.findings && element("small", "finding", row.findings)]],
  agreement: ["Agreement", row => [score(row.agreement)]],
  p_true: ["Chance that it is true", row => [chance(row.p_true)]],
  mean_probability: ["Mean probability", row => [score(row.mean_probability)]],
  expected_dice: ["Expected Dice", row => [score(row.expected_dice), small(lowerBound(row))]],
  confidence: ["Confidence", row => [score(row.confidence)]],
  dice: ["Dice", row => [score(row.dice)]],
  size: ["Size", sizes],
  mark: ["Your mark", marks],
};
const ALWAYS = ["case", "size", "mark"];

/** Unsorted, the list is in the order of its `leading` column, with the worst first. */
function heading(name, leading) {
  const {sort, descending} = form.elements, button = element("button", "", COLUMNS[name][0]), cell = element("th", "", button);
  const column = name === leading ? "" : name;
  const isDescending = Boolean(descending.value) !== (name === "suspicion" && !column);
  if (sort.value === column) cell.ariaSort = isDescending ? "descending" : "ascending";
  cell.title = run.legend[name]?.[1] ?? "";
  button.onclick = () => {
    descending.value = sort.value === column && !descending.value ? "true" : "";
    sort.value = column;
    refresh();
  };
  return cell;
}

function draw() {
  const {rows} = shown, focused = document.activeElement.closest("#rows a")?.hash;
  const names = Object.keys(COLUMNS).filter(name =>
    ALWAYS.includes(name) || name === query().sort || rows.some(row => (row[name] ?? null) !== null));
  $("thead").replaceChildren(element("tr", "", ...names.map(name => heading(name, names.includes("suspicion") ? "suspicion" : "decision"))));
  $("#rows").replaceChildren(...rows.map(row => {
    const line = element("tr", "", ...names.map(name => element("td", name, ...COLUMNS[name][1](row))));
    line.onclick = event => event.target.closest("a") || (location.hash = addressOf(row));
    return line;
  }));
  focusRow(focused);
  const explained = names.filter(name => name in run.legend);
  $("#list-legend dl").replaceChildren(...terms(explained));
  const left = shown.num_left < shown.num_to_review ? `, and ${shown.num_left || "none"} of those left` : "";
  $("#progress").textContent =
    `${shown.num_cases} case(s), ${shown.num_to_review} to review${left}. You have marked ${shown.num_marked}.`;
  $("#count").textContent = `${shown.num_rows} row(s)`;
  $("#structure-filter").hidden = query().by === "case";
  $("#more").hidden = rows.length === shown.num_rows;
  $("#no-rows").hidden = rows.length > 0;
  Object.assign($("#batch-notice"), {textContent: shown.of_batch, hidden: !shown.of_batch});
  Object.assign($("#draw-notice"), {textContent: shown.of_draw, hidden: !shown.of_draw});
  Object.assign($("#list-notice"), {textContent: shown.notice, hidden: !shown.notice});
}

const links = () => [...document.querySelectorAll("#rows a")];
const focusRow = address => links().find(link => link.hash === address)?.focus();

export const refresh = coalesced(async () => {
  sessionStorage.query = JSON.stringify(query());
  shown = await json("worklist", {...query(), count});
  draw();
  if (shown.is_checking) setTimeout(() => $("#worklist").hidden || refresh(), 200);
});

/** Where a row stands in the list. The list stays as it is while cases are open, so that marking one moves no other. */
export function placeOf(address) {
  lastOpened = address;
  return {index: shown.rows.findIndex(row => addressOf(row) === address), total: shown.num_rows};
}

/** The row at `index`, which may lie beyond those that have been fetched. */
export async function rowAt(index) {
  if (index >= shown.rows.length && index < shown.num_rows) {
    const known = new Set(shown.rows.map(addressOf)), more = await json("worklist", {...query(), count: count += PAGE});
    shown.rows.push(...more.rows.filter(row => !known.has(addressOf(row))));
  }
  return shown.rows[index];
}

export async function showWorklist() {
  await refresh();
  focusRow(lastOpened);
}

function moveFocus(step) {
  const all = links();
  all[Math.max(0, all.indexOf(document.activeElement) + step)]?.focus();
}

export const worklistKeys = {
  "j": () => moveFocus(1), "arrowdown": () => moveFocus(1), "k": () => moveFocus(-1), "arrowup": () => moveFocus(-1),
  "/": () => form.elements.search.focus(),
};

export function setUpWorklist() {
  $("#run-name").textContent = run.name;
  form.elements.structure.append(...run.structures.map(name => new Option(name, name)));
  if (!run.has_lesions) $("[value=lesion]").remove();
  for (const [name, value] of Object.entries(JSON.parse(sessionStorage.query ?? "{}"))) {
    form.elements[name][name === "draw_first" ? "checked" : "value"] = value;
  }
  form.elements.by.value ||= "case";
  const onQuery = ({target}) => {
    // The other kinds of row have other columns.
    if (target.name === "by") form.elements.sort.value = form.elements.descending.value = "";
    count = PAGE;
    refresh();
  };
  for (const field of form.querySelectorAll("input, select")) field.addEventListener(field.type === "search" ? "input" : "change", onQuery);
  form.onsubmit = async event => { event.preventDefault(); await refresh(); moveFocus(1); };
  $("#more").onclick = () => { count += 5 * PAGE; refresh(); };
  $("#export").onclick = async () => {
    const href = URL.createObjectURL(await (await request("worklist.csv", query())).blob());
    Object.assign(element("a"), {href, download: "worklist.csv"}).click();
  };
}
