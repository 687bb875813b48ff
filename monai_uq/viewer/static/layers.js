// Which layers are shown, and which one of the plausible outlines or of the raters' labels.

import {$, amount, element, json, run, swatch} from "./page.js";

export const MAPS = ["aleatoric", "epistemic", "disagreement"];
// The key of each layer. Those that share one are hardly ever in the same case.
const KEYS = {
  outline: 1, aleatoric: 2, disagreement: 2, epistemic: 3, opinion: 3, margins: 4, outlines: 5, ellipses: 6, candidates: 6,
  truth: 7, model: 8,
};
// The layers that hold several outlines: the key that steps through them, and what they are called.
const ALTERNATIVES = {outlines: ["P", "plausible outlines"], truth: ["G", "raters"]};

// The reader's choice of layers lasts from case to case, but the outline is always shown at first.
const visible = new Set(["outline", ...MAPS, "opinion", "ellipses", "candidates", "truth", "model"]);
let isBare = false, layout = null, source, structure, isCorrected, hooks;
// By layer: the number of the one outline that is shown, or 0 for all; and what the server has said of them.
let singled = {}, described = {};

const present = () => [...layout.layers, ...isCorrected ? ["model"] : []];

export const shownLayers = () => isBare ? [] : present().filter(layer => visible.has(layer));
export const areAllHidden = () => isBare;
export const singledOut = layer => layout && shownLayers().includes(layer) ? singled[layer] ?? 0 : 0;

/** The `number` and `name` of the outline that the reader could take now, or null. */
export function offeredOutline() {
  const number = singledOut("outlines");
  if (number) return {number, name: `plausible outline ${number}`};
  return layout && shownLayers().includes("opinion") ? {number: 0, name: "the second opinion"} : null;
}

export function clearLayers() {
  layout = null;
  for (const part of ["#layers", "#alternatives", "#layer-remarks"]) $(part).replaceChildren();
  $("#scale").hidden = $("#take").hidden = true;
}

export function openLayers(shownLayout, shownSource, corrected) {
  [layout, source, isCorrected, singled] = [shownLayout, shownSource, corrected, {}];
}

export function setCorrected(corrected) {
  isCorrected = corrected;
  if (layout) list();
}

/** Show the outline again, since the reader is about to judge or change it, and count the alternatives of a structure. */
export function revealOutline(chosen = structure) {
  if (chosen !== structure || described.layout !== layout) described = {layout};
  structure = chosen;
  isBare = false;
  visible.add("outline");
  list();
}

function list() {
  const shown = shownLayers();
  $("#layers").replaceChildren(...Object.entries(KEYS).filter(([layer]) => present().includes(layer)).map(([layer, key]) => {
    const box = Object.assign(element("input"), {type: "checkbox", name: layer, checked: shown.includes(layer)});
    box.onchange = () => toggle([layer]);
    const [title, meaning] = run.legend[layer];
    return Object.assign(element("label", "", box, `${title} `, element("kbd", "", String(key))), {title: meaning});
  }));
  $("#layer-remarks").replaceChildren(...Object.values(layout.remarks).map(text => element("small", "", text)));
  $("#alternatives").replaceChildren(...Object.keys(ALTERNATIVES).filter(layer => shown.includes(layer)).map(alternatives).filter(Boolean));
  const maps = MAPS.filter(name => shown.includes(name)), of = {variance: "probability", logit_variance: "logit"}[layout.scale];
  $("#scale").hidden = !maps.length;
  $("#ticks").replaceChildren(...layout.ticks.map(tick => element("span", "", String(tick))));
  $("#scale-meaning").textContent = of ? `Variance of the ${of}` : "Disagreement";
  $("#scale").title = run.legend[of ? "variance" : "disagreement"][1];
  hooks.onListed();
}

/** A button for each outline of a layer, and how many are empty. The first call asks the server, and lists them anew. */
function alternatives(layer) {
  const asked = described, [key, plural] = ALTERNATIVES[layer];
  if (!(layer in asked)) {
    asked[layer] = [];
    hooks.whileBusy(json("alternatives", {...source, layer, structure}).then(all => {
      asked[layer] = all;
      if (layout === asked.layout) list();
    }));
  }
  const all = asked[layer], numEmpty = all.filter(one => !one.size.value).length, one = all[singled[layer] - 1];
  if (all.length === 1 && layer === "truth") return numEmpty && element("small", "", `The truth has ${structure ? `no ${structure}` : "nothing outlined"}.`);
  const buttons = all.map(({name, colour, size}, index) => {
    const button = element("button", size.value ? "" : "empty", swatch(colour), name.split(" ").at(-1));
    Object.assign(button, {title: `${name}: ${size.value ? amount(size) : "empty"}`, ariaPressed: String(singled[layer] === index + 1)});
    button.onclick = () => single(layer, singled[layer] === index + 1 ? 0 : index + 1);
    return button;
  });
  const count = `${all.length} ${plural}, ${numEmpty || "none"} of them empty`;
  const text = one ? `${one.name} of ${all.length}: ${one.size.value ? amount(one.size) : "empty"}` : count;
  return all.length && element("div", layer, element("p", "", `${text} `, element("kbd", "", key)), ...buttons);
}

function single(layer, number) {
  singled[layer] = number;
  visible.add(layer);
  isBare = false;
  list();
  hooks.update();
}

/** From all of a layer's outlines through each by itself, and back to all. */
function step(layer, direction) {
  if (!present().includes(layer)) return;
  if (!shownLayers().includes(layer)) return single(layer, direction > 0 ? 1 : 0);
  const count = (described[layer]?.length || Infinity) + 1, next = (singled[layer] ?? 0) + direction;
  single(layer, count === Infinity ? Math.max(next, 0) : (next + count) % count);
}

function toggle(layers) {
  for (const layer of layers.filter(one => present().includes(one))) {
    if (isBare || !visible.delete(layer)) visible.add(layer);
    isBare = false;
  }
  list();
  hooks.update();
}

export const layerKeys = {
  "h": () => { isBare = !isBare; list(); hooks.update(); },
  "p": event => step("outlines", event.shiftKey ? -1 : 1), "g": event => step("truth", event.shiftKey ? -1 : 1),
  ...Object.fromEntries(Object.values(KEYS).map(key => [key, () => toggle(Object.keys(KEYS).filter(layer => KEYS[layer] === key))])),
};

/** `update` draws the planes, `whileBusy` waits for a request, and `onListed` is told of every change. */
export function setUpLayers(given) {
  hooks = given;
  $("#bar").style.background = `linear-gradient(90deg, ${run.palette.map(colour => `rgb(${colour})`)})`;
}
