// The three planes of the open case: the crosshair, zoom, window and layers.

import {$, coalesced, element, figure, json, run} from "./page.js";
import {Pane} from "./pane.js";

const MAPS = ["aleatoric", "epistemic"];
// In the order of their keys, each with what to do if a case lacks it.
const LAYERS = {
  outline: "", aleatoric: "", epistemic: "", margins: "predict with --margins", outlines: "predict with --num_outlines",
  ellipses: "", truth: "",
};
const ZOOM_STEP = 1.3, MIN_SPAN = 6, WHEEL_PIXELS = 40;

const panes = [new Pane(), new Pane(), new Pane()];
// The reader's choices of layers and window last from case to case, but the outline is always shown at first.
const visible = new Set(["outline", ...MAPS, "ellipses", "truth"]);
let chosenWindow = null, isBare = false;
let attached, layout = null, view = null, activePane = panes[0], isDrawn = false, hasShownOutline = false, hooks;

const inUse = () => panes.filter(pane => pane.plane);
const windows = () => layout.channels[view.channel]?.windows ?? {};

/** The version of the case whose outline has been on the screen, and so may be marked. */
export const shownVersion = () => hasShownOutline ? layout.version : "";

function revealOutline() {
  isBare = false;
  visible.add("outline");
  listLayers();
}

export const prepareImages = () => attached ??= import("./niivue.js").then(async ({Niivue}) => {
  for (const pane of panes) await pane.attach(Niivue);
});

export function clearImages() {
  layout = view = null;
  isDrawn = hasShownOutline = false;
  $("#panes").classList.add("empty");
  $("#panes").ariaBusy = "true";
  $("#readout").textContent = "";
  $("#tools").inert = true;
}

export async function showImages(name, shownLayout, structure, voxel) {
  layout = shownLayout;
  panes.forEach((pane, index) => pane.setPlane(layout.planes[index], layout));
  $("#panes").classList.toggle("flat", layout.planes.length === 1);
  activePane = panes[0];
  // Near enough to judge an edge, and far enough to know where it is.
  const span = Math.max(1.6 * layout.outlined_extent || Infinity, panes[0].wholeSpan / 4);
  view = {source: {case: name, version: layout.version}, channel: 0, structure, span, place: voxel ? -1 : 0};
  view.voxel = voxel ?? layout.places[0];
  $("#channel").replaceChildren(...layout.channels.map(({name}, index) => new Option(name, index)));
  $("#channel-choice").hidden = layout.channels.length < 2;
  $("#tools").inert = false;
  listWindows();
  revealOutline();
  await update();
}

const draw = coalesced(async () => {
  await prepareImages();
  const drawn = view;
  if (!drawn) return;
  const layers = isBare ? [] : layout.layers.filter(layer => visible.has(layer));
  const state = {
    ...drawn, opacity: Number($("#opacity").value),
    maps: layers.filter(layer => MAPS.includes(layer)), lines: layers.filter(layer => !MAPS.includes(layer)),
  };
  const [i, j, k] = state.voxel, used = inUse();
  const [found, ...shows] = await Promise.all([
    json("voxel", {...state.source, i, j, k, channel: state.channel}), ...used.map(pane => pane.fetchSlice(state)),
  ]);
  for (const [index, show] of shows.entries()) {
    if (view !== drawn) return;
    const notices = await show();
    if (view !== drawn) return;
    hooks.addNotices(notices);
    used[index].place(state);
  }
  readOut(state.voxel, found);
  $("#place-number").textContent = state.place < 0 ? "" : `(${state.place + 1} of ${layout.places.length})`;
  $("#panes").classList.remove("empty");
  isDrawn = true;
  hasShownOutline ||= layers.includes("outline");
});

let numUpdates = 0;

async function update() {
  const number = ++numUpdates;
  $("#panes").ariaBusy = "true";
  try {
    await draw();
  } catch (error) {
    if (number === numUpdates) hooks.fail(error);
  }
  if (number === numUpdates && view) $("#panes").ariaBusy = "false";
}

function readOut(voxel, found) {
  const sides = found.mm?.map((mm, axis) => `${Math.abs(mm).toFixed(1)} ${["LR", "PA", "IS"][axis][Number(mm >= 0)]}`);
  const indices = layout.shape[2] === 1 ? `Pixel ${voxel.slice(0, 2).join(", ")}` : `Voxel ${voxel.join(", ")}`;
  $("#readout").textContent = [
    indices, sides && `${sides.join(", ")} mm`, found.structures.join(", ") || "background",
    ...["value", ...MAPS].map(name => name in found && `${name} ${figure(found[name])}`),
    layout.tilt > 1 && `The planes are the scan's own, tilted by up to ${layout.tilt}°.`,
    isBare && "All layers are hidden: press H.",
  ].filter(Boolean).join(" · ");
}

function listWindows() {
  const names = Object.keys(windows());
  $("#window").replaceChildren(...names.map(name => new Option(name, name)));
  $("#window").disabled = !names.length;
  $("#window").value = names.includes(chosenWindow) ? chosenWindow : names[0];
  view.window = windows()[$("#window").value] ?? [0, 255];
}

function chooseWindow(name) {
  chosenWindow = name;
  listWindows();
  update();
}

function listLayers() {
  $("#layers").replaceChildren(...Object.entries(LAYERS).flatMap(([layer, advice], index) => {
    const has = layout.layers.includes(layer), [title, meaning] = run.legend[layer];
    if (!has && !advice) return [];
    const box = Object.assign(element("input"), {type: "checkbox", name: layer, checked: has && !isBare && visible.has(layer), disabled: !has});
    box.onchange = () => toggle(layer);
    const remark = has ? meaning : `This case has none. To get them, ${advice}.`;
    return element("label", "", box, `${title} `, element("kbd", "", String(index + 1)), element("small", "", remark));
  }));
  const [low, high] = layout.powers, powers = Array.from({length: high - low + 1}, (_, index) => low + index);
  const maps = MAPS.filter(name => layout.layers.includes(name) && visible.has(name));
  $("#scale").hidden = !maps.length;
  $("#ticks").replaceChildren(...powers.map(power => element("span", "", String(Number(`1e${power}`)))));
  $("#scale-meaning").textContent = `${run.legend.variance[1]} Shown: ${maps.join(" plus ")}, of the ${layout.is_of_logits ? "logit" : "probability"}.`;
}

function toggle(layer) {
  if (!layout.layers.includes(layer)) return;
  if (isBare || !visible.delete(layer)) visible.add(layer);
  isBare = false;
  listLayers();
  update();
}

function goTo(voxel, place = -1) {
  Object.assign(view, {voxel, place});
  panes.forEach(pane => pane.recentre());
  return update();
}

/** Draw a structure's outline thicker and go to it, or with "" do so for none. */
export async function showStructure(structure) {
  const asked = view;
  if (!asked) return;
  asked.structure = structure;
  revealOutline();
  $("#panes").ariaBusy = "true";
  const {voxel} = structure ? await json("place", {...asked.source, structure}) : {};
  if (view === asked && asked.structure === structure) await (voxel ? goTo(voxel) : update());
}

function nextPlace(step) {
  const count = layout.places.length, place = view.place < 0 ? 0 : (view.place + step + count) % count;
  goTo(layout.places[place], place);
}

function scroll(pane, step) {
  const {axis} = pane.plane;
  view.voxel = view.voxel.with(axis, Math.max(0, Math.min(layout.shape[axis] - 1, view.voxel[axis] + step)));
  update();
}

function zoom(factor) {
  const whole = Math.max(...inUse().map(pane => pane.wholeSpan));
  view.span = Math.max(MIN_SPAN, Math.min(view.span, whole) / factor);
  goTo(view.voxel, view.place);
}

function drag(pane, event) {
  const moved = [event.movementX, event.movementY];
  if (event.buttons === 2) {
    const [low, high] = view.window, width = (high - low) * Math.exp(moved[0] / 200), middle = (low + high) / 2 + moved[1] * width / 300;
    view.window = [middle - width / 2, middle + width / 2];
    $("#window").selectedIndex = -1;
  } else if (event.buttons === 4 || event.shiftKey) {
    pane.pan(moved);
  } else {
    view.voxel = pane.voxelAt(event, view.voxel);
    panes.filter(other => other !== pane).forEach(other => other.recentre());
  }
  update();
}

const whenOpen = action => event => view && action(event);

export const imageKeys = Object.fromEntries(Object.entries({
  "d": event => nextPlace(event.shiftKey ? -1 : 1),
  "arrowup": () => scroll(activePane, 1), "arrowdown": () => scroll(activePane, -1),
  "pageup": () => scroll(activePane, 10), "pagedown": () => scroll(activePane, -10),
  "+": () => zoom(ZOOM_STEP), "=": () => zoom(ZOOM_STEP), "-": () => zoom(1 / ZOOM_STEP), "0": () => zoom(0),
  "w": () => chooseWindow(Object.keys(windows())[($("#window").selectedIndex + 1) % $("#window").length]),
  "h": () => { isBare = !isBare; listLayers(); update(); },
  ...Object.fromEntries(Object.keys(LAYERS).map((layer, index) => [index + 1, () => toggle(layer)])),
}).map(([key, action]) => [key, whenOpen(action)]));

/** `fail` takes an error of the server's, and `addNotices` what it has since found out about the case. */
export function setUpImages(fail, addNotices) {
  hooks = {fail, addNotices};
  $("#bar").style.background = `linear-gradient(90deg, ${run.palette.map(colour => `rgb(${colour})`)})`;
  for (const pane of panes) {
    const target = pane.element;
    let turned = 0;
    $("#panes").append(target);
    target.oncontextmenu = event => event.preventDefault();
    target.onpointerdown = whenOpen(event => { target.setPointerCapture(event.pointerId); drag(pane, event); });
    target.onpointermove = whenOpen(event => {
      activePane = pane;
      if (target.hasPointerCapture(event.pointerId)) drag(pane, event);
    });
    target.onwheel = whenOpen(event => {
      event.preventDefault();
      // A touchpad sends many small turns for one slice.
      turned += event.deltaMode ? event.deltaY * WHEEL_PIXELS : event.deltaY;
      if (Math.abs(turned) < WHEEL_PIXELS) return;
      const step = -Math.sign(turned);
      turned = 0;
      event.ctrlKey || layout.planes.length === 1 ? zoom(ZOOM_STEP ** step) : scroll(pane, step);
    });
  }
  new ResizeObserver(() => isDrawn && update()).observe($("#panes"));
  const buttons = {"#next-place": "d", "#zoom-in": "+", "#zoom-out": "-", "#zoom-fit": "0"};
  for (const [selector, key] of Object.entries(buttons)) $(selector).onclick = imageKeys[key];
  $("#window").onchange = ({target}) => { chooseWindow(target.value); target.blur(); };
  $("#channel").onchange = ({target}) => { view.channel = target.selectedIndex; chooseWindow(chosenWindow); target.blur(); };
  $("#opacity").oninput = update;
}
