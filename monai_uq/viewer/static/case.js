// The open case: its verdict, its structures and the reader's marks.

import {clearImages, imageKeys, prepareImages, setUpImages, shownVersion, showImages, showStructure} from "./images.js";
import {$, amount, element, interval, json, lowerBound, markOf, run, score, showAlert, swatch, terms} from "./page.js";
import {addressOf, placeOf, rowAt} from "./worklist.js";

export const otherTabs = new BroadcastChannel("marks");
// Its "name", the "structure" that is chosen or "", its "index" in the list, and the server's "summary".
let open = null;
// Marks are sent one after another, so that the last key pressed counts.
let saving = Promise.resolve();

function addNotices(notices) {
  const known = [...$("#notices").children].map(notice => notice.textContent);
  $("#notices").append(...notices.filter(text => text && !known.includes(text)).map(text => element("p", "notice", text)));
}

export function closeCase() {
  $("#note").blur();
  open = null;
  clearImages();
}

export async function showCase(name, structure) {
  closeCase();
  const {index, total} = placeOf(addressOf({case: name, structure})), opening = open = {name, structure, index};
  $("#case-name").textContent = name;
  $("#position").textContent = index < 0 ? "" : `${index + 1} of ${total}`;
  $("#previous-case").disabled = index < 1;
  $("#next-case").disabled = index + 1 === total;
  for (const part of ["#notices", "#verdict", "#structures", "#layers"]) $(part).replaceChildren();
  $("#scale").hidden = true;
  try {
    await refreshSummary();
    if (opening.summary.decision === "failed") throw new Error("This case has failed, so there is nothing to show.");
    const [layout] = await Promise.all([json("layout", {case: name}), prepareImages()]);
    const {voxel} = opening.structure ? await json("place", {case: name, version: layout.version, structure: opening.structure}) : {};
    if (open !== opening) return;
    addNotices(layout.notices);
    await showImages(name, layout, opening.structure, voxel);
  } catch (error) {
    if (open !== opening) return;
    addNotices([error.message]);
    $("#panes").ariaBusy = "false";
  }
  // The server reads the next case while this one is looked at. Any fault of it is told when it is opened.
  const next = await rowAt(index + 1);
  if (next && open === opening) json("layout", {case: next.case}).catch(() => {});
}

export async function refreshSummary() {
  const asked = open;
  await saving;
  const summary = await json("summary", {case: asked.name});
  asked.summary = summary;
  if (open !== asked) return;
  addNotices([summary.notice]);
  drawVerdict();
  drawMarks();
}

function drawVerdict() {
  const {summary} = open, fraction = summary.ejection_fraction;
  const explained = (name, ...shown) => element("details", "", element("summary", "", ...shown), element("small", "", run.legend[name][1]));
  const figures = {
    expected_dice: summary.expected_dice !== null && [score(summary.expected_dice), lowerBound(summary)].filter(Boolean).join(", "),
    dice: score(summary.dice), confidence: score(summary.confidence), familiarity: score(summary.familiarity),
    ejection_fraction: fraction && `${amount(fraction)}, ${interval(fraction, summary.interval_level)}`,
  };
  $("#verdict").replaceChildren(
    explained("decision", element("strong", summary.decision, summary.decision), summary.reason && `: ${summary.reason}`),
    ...Object.entries(figures).filter(([, text]) => text).map(([name, text]) => explained(name, `${run.legend[name][0]} ${text}`)),
  );
}

function structureButton(name, ...content) {
  const button = element("button", "", element("span", "mark", markOf(open.summary.marks[name])), ...content);
  button.ariaCurrent = String(name === open.structure);
  button.onclick = () => choose(name);
  return button;
}

function drawMarks() {
  const {summary, structure} = open, own = Object.hasOwn(summary.marks, structure) ? summary.marks[structure] : {};
  $("#structures").replaceChildren(structureButton("", "Whole case"), ...summary.structures.map(one => {
    const quality = one.expected_dice !== null ? `expected Dice ${score(one.expected_dice)}` : one.confidence !== null && `confidence ${score(one.confidence)}`;
    const range = one.size && (one.size.value || one.size.low !== null) ? ` (${interval(one.size, summary.interval_level)})` : "";
    const size = (one.size?.value ? amount(one.size) : one.size ? "not found" : "no size") + range;
    const verdict = one.reason && one.reason !== summary.reason && element("small", "", element("strong", "review", "review"), `: ${one.reason}`);
    const figures = [size, quality, one.dice !== null && `Dice ${score(one.dice)}`].filter(Boolean).join(" · ");
    return structureButton(one.structure, swatch(one.colour), one.structure, element("small", "", figures), verdict);
  }));
  $("#target").textContent = structure || "the whole case";
  for (const button of $("#mark-buttons").children) {
    const isSet = Boolean(own.mark) && own.mark === button.dataset.mark && !own.stale;
    Object.assign(button, {ariaPressed: String(isSet), className: isSet ? own.mark : ""});
  }
  if (document.activeElement !== $("#note")) $("#note").value = own.note ?? "";
  const advice = own.stale ? ": the outline has changed since. Look again, and mark it anew." : ", saved in review.csv.";
  $("#mark-state").replaceChildren(...own.mark ? [markOf(own), advice] : [own.note ? "The note is saved in review.csv." : "No mark yet."]);
}

function choose(structure) {
  $("#note").blur();
  open.structure = structure;
  drawMarks();
  const list = $("#structures"), button = list.querySelector("[aria-current=true]");
  list.scrollTop = button.offsetTop - (list.clientHeight - button.clientHeight) / 2;
  showStructure(structure).catch(fail);
}

function nextStructure(step) {
  const names = ["", ...open.summary.structures.map(one => one.structure)];
  choose(names.at((names.indexOf(open.structure) + step) % names.length));
}

/** `change` has a "mark" or a "note". */
function save(change) {
  const marked = open, version = shownVersion();
  if (change.mark && !version) return showAlert("Not saved: no outline is on the screen to be marked.");
  const body = JSON.stringify({case: marked.name, structure: marked.structure, version, ...change});
  saving = saving.then(async () => {
    try {
      marked.summary = await json("mark", {}, {method: "POST", headers: {"Content-Type": "application/json"}, body, keepalive: true});
    } catch (error) {
      error.message = `Not saved, for ${marked.name}${change.note ? ` (“${change.note}”)` : ""}. ${error.message}`;
      return fail(error);
    }
    showAlert("");
    otherTabs.postMessage(marked.name);
    if (open === marked) drawMarks();
  });
}

export const allSaved = () => saving;

function fail(error) {
  showAlert(error.message);
  if (error.status === 409 && open) showCase(open.name, open.structure);
}

async function nextCase(step) {
  const row = await rowAt(open.index + step);
  if (row) location.hash = addressOf(row);
}

const whenSummarized = action => event => open.summary && action(event);

export const caseKeys = {
  ...imageKeys,
  "escape": () => location.hash = "",
  "j": () => nextCase(1), "k": () => nextCase(-1),
  "s": whenSummarized(event => nextStructure(event.shiftKey ? -1 : 1)), "c": whenSummarized(() => choose("")),
  "a": () => save({mark: "accepted"}), "r": () => save({mark: "rejected"}), "f": () => save({mark: "flagged"}),
  "u": () => save({mark: ""}), "n": whenSummarized(() => $("#note").focus()),
};

export function setUpCase() {
  setUpImages(fail, addNotices);
  $("#structure-list").append(element("details", "", element("summary", "", "What these figures mean"),
    element("dl", "", ...terms(["size", "expected_dice", "confidence"]))));
  for (const [selector, key] of Object.entries({"#to-list": "escape", "#next-case": "j", "#previous-case": "k"})) $(selector).onclick = caseKeys[key];
  for (const button of $("#mark-buttons").children) button.onclick = () => save({mark: button.dataset.mark});
  const note = $("#note");
  note.onchange = () => save({note: note.value.trim()});
  note.onkeydown = event => { if (event.key === "Enter" && !event.isComposing) note.blur(); };
  addEventListener("pagehide", () => note.blur());
}
