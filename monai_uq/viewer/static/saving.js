// Sends the reader's marks, notes and edits one after another, so that the last key pressed counts.

import {$, json, run, showAlert} from "./page.js";

const RETRY_MILLISECONDS = 2000;

export const otherTabs = new BroadcastChannel("marks");
let saving = Promise.resolve(), retry = null;
// The notes that have not reached the file, by what they are written on: each its `target`, `text` and any `failure`.
const unsent = new Map();
const keyOf = target => JSON.stringify([target.case, target.structure, target.lesion]);

export const allSaved = () => saving;

/** The text of a note that is still on its way, or undefined. */
export const unsentNote = target => unsent.get(keyOf(target))?.text;

/** Post what `makeBody` returns once all earlier requests are answered, and give the answer to `onSaved`. */
export function send(path, makeBody, onSaved) {
  const sent = saving.then(async () => {
    const body = JSON.stringify(makeBody());
    const answer = await json(path, {}, {method: "POST", headers: {"Content-Type": "application/json"}, body, keepalive: true});
    otherTabs.postMessage(answer.case);
    onSaved(answer);
  });
  saving = sent.catch(() => {});
  return sent;
}

/** Save a note on a `target`, which names a case, a structure and a lesion. It is kept and sent again until that works. */
export function saveNote(target, text, onSaved) {
  const note = {target, text, onSaved};
  unsent.set(keyOf(target), note);
  sendNote(note);
}

/** Send the notes that this tab was left with, before a reload or a restart of the viewer on the same port. */
export function resumeNotes(onSaved) {
  for (const {target, text} of JSON.parse(sessionStorage[`notes ${run.id}`] ?? "[]")) saveNote(target, text, onSaved);
}

export function resendNotes() {
  clearTimeout(retry);
  for (const note of unsent.values()) if (note.failure && !note.isOnItsWay) sendNote(note);
}

async function sendNote(note) {
  const key = keyOf(note.target);
  note.isOnItsWay = true;
  try {
    await send("mark", () => ({...note.target, note: note.text}), summary => {
      if (unsent.get(key) === note) unsent.delete(key);
      note.onSaved(summary);
    });
  } catch (error) {
    note.failure = error.message;
    clearTimeout(retry);
    retry = setTimeout(resendNotes, RETRY_MILLISECONDS);
  }
  note.isOnItsWay = false;
  const failed = [...unsent.values()].filter(one => one.failure);
  sessionStorage[`notes ${run.id}`] = JSON.stringify(failed);
  const texts = failed.map(({target, text}) => `“${text}” on ${target.case}`).join(", ");
  $("#unsent").hidden = !failed.length;
  $("#unsent").textContent = failed.length ? `Not saved yet: the note ${texts}. This page keeps trying. ${failed[0].failure}` : "";
}

export function tellUnsaved(name, error) {
  showAlert(`Not saved, for ${name}. ${error.message}`);
}

addEventListener("beforeunload", event => [...unsent.values()].some(note => note.failure) && event.preventDefault());
