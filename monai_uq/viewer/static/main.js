// Chooses the screen by the address, and hands it the keys.

import {allSaved, caseKeys, closeCase, otherTabs, refreshSummary, setUpCase, showCase} from "./case.js";
import {prepareImages} from "./images.js";
import {$, json, run, showAlert, terms} from "./page.js";
import {refresh, setUpWorklist, showWorklist, worklistKeys} from "./worklist.js";

// A held key may scroll or zoom, but must not mark case after case.
const REPEATING = ["arrowup", "arrowdown", "pageup", "pagedown", "+", "=", "-", "j", "k"];
const isCaseOpen = () => !$("#case").hidden;

async function route() {
  const address = new URLSearchParams(location.hash.slice(1)), name = address.get("case");
  closeCase();
  $("#case").hidden = name === null;
  $("#worklist").hidden = name !== null;
  if (name !== null) return showCase(name, address.get("structure") ?? "");
  await allSaved();
  await showWorklist();
}

function onKey(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || $("#help").open) return;
  if (event.target.matches("select, input:not([type=checkbox], [type=range])")) return key === "escape" && event.target.blur();
  const action = {...isCaseOpen() ? caseKeys : worklistKeys, "?": () => $("#help").showModal()}[key];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || REPEATING.includes(key)) action(event);
}

async function start() {
  Object.assign(run, await json("run"));
  $("#terms").append(...terms(Object.keys(run.legend).filter(name => !["lesions", "risk", "reliability"].includes(name))));
  for (const button of document.querySelectorAll(".help-button")) button.onclick = () => $("#help").showModal();
  setUpWorklist();
  setUpCase();
  addEventListener("hashchange", route);
  addEventListener("keydown", onKey);
  // Another tab, another viewer or a new run may have changed the marks.
  window.onfocus = otherTabs.onmessage = () => isCaseOpen() ? refreshSummary() : refresh();
  if (location.hash) await refresh();
  await route();
  // Any failure is told when a case is opened.
  setTimeout(() => prepareImages().catch(() => {}), 300);
}

$("#alert").onclick = () => showAlert("");
addEventListener("unhandledrejection", event => showAlert(event.reason.message));
start();
