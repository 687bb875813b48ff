// The list of cases or structures. The server filters and sorts it.

import {$, amount, coalesced, element, interval, json, lowerBound, markOf, request, run, score, swatch, terms} from "./page.js";

const PAGE = 100;
const form = $("#query");
let count = PAGE, shown = {rows: [], num_rows: 0}, lastOpened = null;

const query = () => Object.fromEntries(new FormData(form));
const small = text => text && element("small", "", text);

export const addressOf = row => `#${new URLSearchParams({case: row.case, ...row.structure && {structure: row.structure}})}`;

function sizes(row) {
  if (row.structure) return [amount(row.size), " ", small(interval(row.size, row.interval_level))];
  const lines = row.structures.map(one => element(
    "div", "", swatch(one.colour), `${one.structure} ${amount(one.size)} `, small(interval(one.size, row.interval_level))));
  const others = row.num_structures - lines.length;
  return [...lines, others && small(`and ${others} more`)];
}

function marks(row) {
  const ofStructures = (row.structure_marks ?? []).map(mark => markOf(mark).textContent ?? "note");
  const counts = [...new Set(ofStructures)].map(kind => `${ofStructures.filter(one => one === kind).length} ${kind}`);
  return [markOf(row), small(row.note), counts.length && small(`Structures: ${counts.join(", ")}`)];
}

// By the name that it is sorted by: a column's title and cells. Those of the scores are left out where they are empty.
const COLUMNS = {
  case: ["Case", row => [Object.assign(element("a", "", row.case), {href: addressOf(row)})]],
  structure: ["Structure", row => row.structure ? [swatch(row.colour), row.structure] : []],
  verdict: ["Verdict", row => [element("strong", row.decision, row.decision), small(row.reason)]],
  expected_dice: ["Expected Dice", row => [score(row.expected_dice), small(lowerBound(row))]],
  confidence: ["Confidence", row => [score(row.confidence)]],
  dice: ["Dice", row => [score(row.dice)]],
  size: ["Size and interval", sizes],
  mark: ["Your mark", marks],
};
const ALWAYS = ["case", "verdict", "size", "mark"];

function heading(name) {
  const {sort, descending} = form.elements, button = element("button", "", COLUMNS[name][0]), cell = element("th", "", button);
  const column = name === "verdict" ? "" : name;
  if (sort.value === column) cell.ariaSort = descending.value ? "descending" : "ascending";
  cell.title = run.legend[column || "decision"]?.[1] ?? "";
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
  $("thead").replaceChildren(element("tr", "", ...names.map(heading)));
  $("#rows").replaceChildren(...rows.map(row => {
    const line = element("tr", "", ...names.map(name => element("td", name, ...COLUMNS[name][1](row))));
    line.onclick = event => event.target.closest("a") || (location.hash = addressOf(row));
    return line;
  }));
  focusRow(focused);
  const explained = names.map(name => name === "verdict" ? "decision" : name).filter(name => name in run.legend);
  $("#list-legend dl").replaceChildren(...terms(explained));
  $("#progress").textContent = `${shown.num_cases} case(s), ${shown.num_to_review} to review. You have marked ${shown.num_marked}.`;
  $("#count").textContent = `${shown.num_rows} row(s)`;
  $("#structure-filter").hidden = query().by !== "structure";
  $("#more").hidden = rows.length === shown.num_rows;
  $("#no-rows").hidden = rows.length > 0;
  Object.assign($("#batch-notice"), {textContent: shown.of_batch, hidden: !shown.of_batch});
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
  for (const [name, value] of Object.entries(JSON.parse(sessionStorage.query ?? "{}"))) form.elements[name].value = value;
  form.oninput = () => { count = PAGE; refresh(); };
  form.onsubmit = async event => { event.preventDefault(); await refresh(); moveFocus(1); };
  $("#more").onclick = () => { count += 5 * PAGE; refresh(); };
  $("#export").onclick = async () => {
    const href = URL.createObjectURL(await (await request("worklist.csv", query())).blob());
    Object.assign(element("a"), {href, download: "worklist.csv"}).click();
  };
}
