// Chooses the screen by the address, and hands it the keys.

import {caseKeys, closeCase, refreshSummary, setUpCase, showCase} from "./case.js";
import {prepareImages} from "./images.js";
import {$, json, run, showAlert, terms} from "./page.js";
import {allSaved, otherTabs, resumeNotes} from "./saving.js";
import {refresh, setUpWorklist, showWorklist, worklistKeys} from "./worklist.js";

// A held key may scroll or zoom, but must not mark case after case.
const REPEATING = ["arrowup", "arrowdown", "arrowleft", "arrowright", "pageup", "pagedown", ..."+=-jk[],."];
const OF_THE_REPORT = ["lesions", "close_up", "risk", "reliability"];
const isCaseOpen = () => !$("#case").hidden;

async function route() {
  const address = new URLSearchParams(location.hash.slice(1)), name = address.get("case");
  closeCase();
  showAlert("");
  $("#case").hidden = name === null;
  $("#worklist").hidden = name !== null;
  if (name !== null) return showCase({case: name, structure: address.get("structure") ?? "", lesion: Number(address.get("lesion")) || 0});
  await allSaved();
  await showWorklist();
}

function onKey(event) {
  const key = event.key.toLowerCase();
  // Some keyboards need AltGr or Option for a bracket.
  const isBracket = "[]".includes(key) && !event.metaKey, isUndoOrRedo = "zy".includes(key) && !event.altKey;
  if ((event.ctrlKey || event.metaKey || event.altKey) && !isBracket && !isUndoOrRedo || $("#help").open) return;
  if (key === "enter" && event.target.matches("a, button, summary")) return;
  if (event.target.matches("select, input:not([type=checkbox], [type=range])")) return key === "escape" && event.target.blur();
  const actions = {...isCaseOpen() ? caseKeys : worklistKeys, "?": () => $("#help").showModal()};
  const action = event.shiftKey && actions[`shift+${key}`] || actions[key];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || REPEATING.includes(key)) action(event);
}

async function start() {
  Object.assign(run, await json("run"));
  $("#terms").append(...terms(Object.keys(run.legend).filter(name => !OF_THE_REPORT.includes(name))));
  for (const button of document.querySelectorAll(".help-button")) button.onclick = () => $("#help").showModal();
  setUpWorklist();
  setUpCase();
  addEventListener("hashchange", route);
  addEventListener("keydown", onKey);
  // After the mouse has used a control, Enter and the arrows are the planes' again.
  $("#case").addEventListener("click", event => { if (event.detail) event.target.closest("button, summary, [type=range]")?.blur(); });
  // Another tab, another viewer or a new run may have changed the marks or the outline.
  window.onfocus = otherTabs.onmessage = () => isCaseOpen() ? refreshSummary() : refresh();
  resumeNotes(window.onfocus);
  await (location.hash ? refresh() : route()).finally(() => $("#loading").hidden = true);
  if (location.hash) await route();
  // Any failure is told when a case is opened.
  setTimeout(() => prepareImages().catch(() => {}), 300);
}

$("#alert").onclick = () => showAlert("");
addEventListener("unhandledrejection", event => showAlert(event.reason.message));
start();
