// The open case: its verdict, what is chosen in it, and the reader's marks and edits.

import {drawLesions, drawStructures, lesionName, listedStructures, scrollToChosen} from "./choices.js";
import {drawHistory} from "./editing.js";
import {
  clearImages, hasShownOutline, imageKeys, prepareImages, redrawLines, setUpImages, showChosen, showClicks, showImages, whileBusy,
} from "./images.js";
import {setCorrected} from "./layers.js";
import {$, amount, element, interval, json, lowerBound, markOf, run, score, showAlert} from "./page.js";
import {allSaved, resendNotes, saveNote, send, tellUnsaved, unsentNote} from "./saving.js";
import {addressOf, placeOf, rowAt} from "./worklist.js";

// Its "name" and its "index" in the list; the chosen "structure" or "", and "lesion" or 0; the server's "summary" and
// "lesions"; and the "version" of its outline that is on the screen.
let open = null;

const target = () => ({case: open.name, structure: open.lesion ? "" : open.structure, lesion: open.lesion});

function addNotices(notices) {
  const known = [...$("#notices").children].map(notice => notice.textContent);
  $("#notices").append(...notices.filter(text => text && !known.includes(text)).map(text => element("p", "notice", text)));
}

export function closeCase() {
  $("#note").blur();
  open = null;
  clearImages();
}

/** Open a row of the list. A reload keeps what the reader has `chosen` in the case since. */
export async function showCase(row, chosen = history.state ?? row) {
  closeCase();
  const {index, total} = placeOf(addressOf(row)), name = row.case;
  const opening = open = {name, row, index, structure: chosen.structure, lesion: chosen.lesion, lesions: []};
  $("#case-name").textContent = name;
  $("#position").textContent = index < 0 ? "" : `${index + 1} of ${total}`;
  $("#previous-case").disabled = index < 1;
  $("#next-case").disabled = index + 1 === total;
  for (const part of ["#notices", "#verdict", "#structures", "#lesions", "#edit-state"]) $(part).replaceChildren();
  $("#structure-search").value = "";
  try {
    await refreshSummary();
    if (opening.summary.decision === "failed") throw new Error("This case has failed, so there is nothing to show.");
    const [layout] = await Promise.all([json("layout", {case: name}), prepareImages()]);
    if (open !== opening) return;
    addNotices(layout.notices);
    // A new prediction may have left no such lesion or structure.
    if (!layout.lesions.some(one => one.lesion === open.lesion)) open.lesion = 0;
    if (!listedStructures(open.summary).some(one => one.structure === open.structure)) open.structure = "";
    Object.assign(open, {lesions: layout.lesions, version: layout.version});
    drawSummary();
    scrollToChosen();
    await showImages(name, layout, open.summary.is_corrected, chosenThing());
  } catch (error) {
    if (open !== opening) return;
    addNotices([error.message]);
    $("#panes").ariaBusy = "false";
  }
  // The server reads the next case while this one is looked at. Any fault of it is told when it is opened.
  const next = await rowAt(index + 1);
  if (next && next.case !== name && open === opening) json("layout", {case: next.case}).catch(() => {});
}

export async function refreshSummary() {
  const asked = open;
  let queue, summary;
  // An answer that crosses one of this page's own edits would be taken for another tab's work.
  do {
    await (queue = allSaved());
    summary = await json("summary", {case: asked.name});
  } while (queue !== allSaved());
  await takeSummary(asked, summary);
}

/** Show the server's `summary` of a case, and its outline anew if this page or another has changed that. */
async function takeSummary(shown, summary) {
  const {changed, version} = summary, earlier = shown.version;
  shown.summary = summary;
  if (changed) shown.version = version;
  if (open !== shown) return;
  addNotices([summary.notice]);
  drawSummary();
  if (changed || !earlier || earlier === version) return changed && redrawLines(changed.box);
  if (earlier.split(".")[0] !== version.split(".")[0]) return showCase(open.row, open);
  $("#edit-state").textContent = "Another tab or program has changed the outline, which is shown anew.";
  await redrawLines();
  if (shown.version === earlier) shown.version = version;
}

function drawSummary() {
  const {summary} = open;
  drawVerdict();
  drawMarks();
  drawHistory(summary);
  setCorrected(summary.is_corrected);
  showClicks(summary.clicks);
}

function drawVerdict() {
  const {summary} = open, fraction = summary.ejection_fraction;
  const explained = (name, ...shown) => element("details", name, element("summary", "", ...shown), element("small", "", run.legend[name][1]));
  const figures = {
    suspicion: score(summary.suspicion),
    expected_dice: summary.expected_dice !== null && [score(summary.expected_dice), lowerBound(summary)].filter(Boolean).join(", "),
    dice: summary.dice !== null && score(summary.dice) + (summary.num_raters > 1 ? `, the mean of ${summary.num_raters} raters` : ""),
    confidence: score(summary.confidence), familiarity: score(summary.familiarity),
    ejection_fraction: fraction && `${amount(fraction)}, ${interval(fraction, summary.interval_level)}`,
  };
  const verdict = summary.is_corrected ? "corrected" : summary.decision;
  $("#verdict").replaceChildren(
    explained("decision", element("strong", verdict, verdict), summary.reason && `: ${summary.reason}`),
    ...summary.findings ? [explained("findings", element("span", "finding", summary.findings))] : [],
    ...Object.entries(figures).filter(([, text]) => text).map(([name, text]) => explained(name, `${run.legend[name][0]} ${text}`)),
  );
}

function ownMark() {
  const {summary: {marks, lesion_marks}, structure, lesion} = open;
  return (lesion ? lesion_marks[lesion] : Object.hasOwn(marks, structure) && marks[structure]) || {};
}

const ownNote = () => unsentNote(target()) ?? ownMark().note ?? "";

/** What the planes must know of the chosen structure or lesion. */
function chosenThing() {
  const {structure, lesion, summary} = open, piece = open.lesions.find(one => one.lesion === lesion);
  const own = [...summary.structures, ...summary.missed].find(one => one.structure === structure);
  return {structure, lesion, colour: own?.colour, title: piece ? `${lesionName(piece)}, ${structure}` : structure};
}

function drawMarks() {
  const own = ownMark(), piece = open.lesions.find(one => one.lesion === open.lesion);
  drawStructures(open, choose);
  drawLesions(open, choose);
  $("#target").textContent = piece ? lesionName(piece).toLowerCase() : open.structure || "the whole case";
  for (const button of $("#mark-buttons").children) {
    const isSet = Boolean(own.mark) && own.mark === button.dataset.mark && !own.stale;
    Object.assign(button, {ariaPressed: String(isSet), className: isSet ? own.mark : ""});
  }
  if (document.activeElement !== $("#note")) $("#note").value = ownNote();
  const advice = own.stale ? ": the outline has changed since. Look again, and mark it anew." : ", saved in review.csv.";
  const unmarked = own.note ? "The note is saved in review.csv."
    : piece ? (piece.is_candidate ? "Accept adds it to the outline." : "Reject takes it out of the outline.")
    : open.summary.structures.some(one => one.is_corrected && !one.size) ? "No mark yet."
    : `No mark yet. Accept confirms ${open.summary.is_corrected ? "your correction" : "the outline as it is"}.`;
  $("#mark-state").replaceChildren(...own.mark ? [markOf(own), advice] : [unmarked]);
}

function choose(structure, lesion = 0) {
  $("#note").blur();
  Object.assign(open, {structure, lesion});
  history.replaceState({structure, lesion}, "");
  drawMarks();
  scrollToChosen();
  showChosen(chosenThing());
}

function nextStructure(step) {
  const names = ["", ...listedStructures(open.summary).map(one => one.structure)];
  choose(names.at((Math.max(0, names.indexOf(open.structure)) + step) % names.length));
}

function nextLesion(step) {
  const {lesions} = open, index = lesions.findIndex(one => one.lesion === open.lesion);
  const next = lesions.at((index < 0 ? Math.min(step, 0) : index + step) % lesions.length);
  if (next) choose(next.structure, next.lesion);
}

/** Send a mark or an edit of the outline on the screen. It settles when the result is drawn, or the failure is told. */
function change(path, body) {
  const shown = open;
  let drawing;
  resendNotes();
  const sent = send(path, () => ({version: shown.version ?? "", ...body}), summary => {
    showAlert("");
    if (open === shown && summary.changed) $("#edit-state").textContent = inWords(summary, body);
    drawing = takeSummary(shown, summary);
  });
  return whileBusy(sent.then(() => drawing, error => {
    tellUnsaved(shown.name, error);
    if (error.status === 409 && open === shown) return refreshSummary();
  }));
}

function inWords({changed: {step, box, structures, num_slices, num_new_pieces}, is_corrected}, {tool}) {
  if (!step) return `There is nothing to ${tool}.`;
  const done = {undo: `The ${step} is undone.`, redo: `The ${step} is redone.`}[tool];
  if (!box) return done ?? (tool ? `The ${step} has changed no voxel.` : "");
  const amounts = ({structure, added, removed, is_gone}) => is_gone ? `all of ${structure} is removed`
    : [structure, added.value && `+${amount(added)}`, removed.value && `−${amount(removed)}`].filter(Boolean).join(" ");
  const changes = structures.length > 2 ? `${structures.length} structures have changed` : structures.map(amounts).join(", ");
  const saved = is_corrected ? "Saved" : "The outline is the model's again";
  const pieces = num_new_pieces ? `, with ${num_new_pieces} new separate piece(s)` : "";
  return done ? `${done} ${saved}.` : `${saved}${pieces}: ${changes}${num_slices > 1 ? `, over ${num_slices} slices` : ""}.`;
}

function mark(given) {
  if (given && !hasShownOutline()) return showAlert("Not saved: no outline is on the screen to be marked.");
  change("mark", {...target(), mark: given});
}

const edit = body => change("edit", {case: open.name, structure: open.structure, ...body});

function writeNote() {
  const shown = open, text = $("#note").value.trim();
  if (!shown?.summary) return;
  if (text === ownNote()) return resendNotes();
  saveNote(target(), text, summary => takeSummary(open?.name === shown.name ? open : shown, summary));
}

function fail(error) {
  showAlert(error.message);
  if (error.status === 409 && open) showCase(open.row, open);
}

async function nextCase(step) {
  const row = await rowAt(open.index + step);
  if (row) location.hash = addressOf(row);
}

const whenSummarized = action => event => open.summary && action(event);
const direction = event => event.shiftKey ? -1 : 1;

export const caseKeys = {
  ...imageKeys,
  "escape": () => location.hash = "",
  "j": () => nextCase(1), "k": () => nextCase(-1),
  "s": whenSummarized(event => nextStructure(direction(event))), "c": whenSummarized(() => choose("")),
  "l": whenSummarized(event => nextLesion(direction(event))), "/": () => $("#structure-search").focus(),
  "a": () => mark("accepted"), "r": () => mark("rejected"), "f": () => mark("flagged"),
  "u": () => mark(""), "n": whenSummarized(() => $("#note").focus()),
};

export function setUpCase() {
  setUpImages({fail, addNotices, edit, choose});
  for (const [selector, key] of Object.entries({"#to-list": "escape", "#next-case": "j", "#previous-case": "k"})) $(selector).onclick = caseKeys[key];
  for (const button of $("#mark-buttons").children) button.onclick = () => mark(button.dataset.mark);
  const note = $("#note"), search = $("#structure-search");
  note.onblur = writeNote;
  note.onkeydown = event => {
    if (event.key === "Escape" && open.summary) note.value = ownNote();
    if (event.key === "Enter" && !event.isComposing) note.blur();
  };
  search.oninput = whenSummarized(drawMarks);
  search.onkeydown = whenSummarized(event => {
    const [first] = listedStructures(open.summary);
    if (event.key !== "Enter" || !first) return;
    search.value = "";
    search.blur();
    choose(first.structure);
  });
  addEventListener("pagehide", () => note.blur());
}
