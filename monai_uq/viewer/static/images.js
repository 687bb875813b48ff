// The three planes of the open case: the crosshair, zoom and window, and what the pointer does in them.

import {applyAt, brushRadius, dragTo, drawTake, editingKeys, isEditing, lift, openEditing, press, setUpEditing} from "./editing.js";
import {areAllHidden, clearLayers, layerKeys, MAPS, openLayers, revealOutline, setUpLayers, shownLayers, singledOut} from "./layers.js";
import {$, coalesced, figure, json, swatch} from "./page.js";
import {Pane} from "./pane.js";

const ZOOM_STEP = 1.3, MIN_SPAN = 6, WHEEL_PIXELS = 40;
// So many voxels are in sight round an outline at first, however small it is.
const MIN_FIRST_SPAN = 36;
// A lesion is judged against the tissue around it.
const MIN_LESION_SPAN = 72;

const panes = [new Pane(), new Pane(), new Pane()];
// The reader's choice of window lasts from case to case.
let chosenWindow = null, clicks = [], usesClicks = false, structuresAtCrosshair = [];
let attached, layout = null, view = null, activePane = panes[0], isDrawn = false, wasOutlineShown = false, hasNewEdit = false, hooks;

const inUse = () => panes.filter(pane => pane.plane);
const windows = () => layout.channels[view.channel]?.windows ?? {};

/** Whether the case's outline has been on the screen, and so may be marked. */
export const hasShownOutline = () => wasOutlineShown;

export const prepareImages = () => attached ??= import("./niivue.js").then(async ({Niivue}) => {
  for (const pane of panes) await pane.attach(Niivue);
});

export function clearImages() {
  lift();
  layout = view = null;
  isDrawn = wasOutlineShown = false;
  clearLayers();
  $("#panes").classList.add("empty");
  $("#panes").ariaBusy = "true";
  $("#readout").textContent = $("#hint").textContent = "";
  $("#chosen").hidden = $("#view-tools").inert = $("#edit-tools").inert = true;
}

/** `chosen` has a `structure` and a `lesion`, which may be "" and 0, and their `title` and `colour`. */
export async function showImages(name, shownLayout, isCorrected, chosen) {
  layout = shownLayout;
  panes.forEach((pane, index) => pane.setPlane(layout.planes[index], layout));
  $("#panes").classList.toggle("flat", layout.planes.length === 1);
  activate(panes[0]);
  view = {source: {case: name, version: layout.version}, channel: 0, structure: "", lesion: 0, span: spanOfCase(), place: 0};
  view.voxel = layout.places[0];
  $("#channel").replaceChildren(...layout.channels.map(({name}, index) => new Option(name, index)));
  $("#channel-choice").hidden = layout.channels.length < 2;
  $("#view-tools").inert = $("#edit-tools").inert = false;
  listWindows();
  openLayers(layout, view.source, isCorrected);
  openEditing(layout, view.span);
  await showChosen(chosen);
}

/** Near enough to judge an edge, and far enough to know where it is. */
const spanOfCase = () =>
  Math.min(Math.max(1.6 * layout.outlined_extent || Infinity, MIN_FIRST_SPAN, panes[0].wholeSpan / 4), wholeSpan());
const wholeSpan = () => Math.max(...inUse().map(pane => pane.wholeSpan));

/** Fetch and show some panes' slices in a `state`, unless the view is no longer the `drawn` one by then. */
async function drawPanes(used, state, drawn) {
  const shows = await Promise.all(used.map(pane => pane.fetchSlice(state)));
  for (const [index, show] of shows.entries()) {
    if (view !== drawn) return;
    const notices = await show();
    if (view !== drawn) return;
    hooks.addNotices(notices);
    used[index].place(state);
  }
}

const draw = coalesced(async () => {
  await prepareImages();
  const drawn = view;
  if (!drawn) return;
  const layers = shownLayers();
  const state = {
    ...drawn, opacity: Number($("#opacity").value), singled: {outlines: singledOut("outlines"), truth: singledOut("truth")},
    maps: layers.filter(layer => MAPS.includes(layer)), lines: layers.filter(layer => !MAPS.includes(layer)),
    clicks: clicks.filter(click => layers.includes("outline") && ["", click.structure].includes(drawn.structure)),
  };
  const [i, j, k] = state.voxel, others = inUse().filter(pane => pane !== activePane), isAfterEdit = hasNewEdit;
  hasNewEdit = false;
  // The plane that was edited needs only its lines, and must not wait for the others' new slices.
  if (isAfterEdit) await drawPanes([activePane], state, drawn);
  if (view !== drawn) return;
  const [found] = await Promise.all([
    json("voxel", {...state.source, i, j, k, channel: state.channel}), drawPanes(isAfterEdit ? others : [activePane, ...others], state, drawn),
  ]);
  if (view !== drawn) return;
  readOut(state.voxel, found);
  structuresAtCrosshair = found.structures;
  $("#place-number").textContent = state.place < 0 ? "" : `${state.place + 1} of ${layout.places.length}`;
  $("#panes").classList.remove("empty");
  isDrawn = true;
  wasOutlineShown ||= layers.includes("outline");
});

let numWaits = 0;

/** Wait for some `work`, with the planes marked as busy. Its failure is told, unless another case is open by then. */
export async function whileBusy(work) {
  const awaited = view;
  numWaits++;
  if (view) $("#panes").ariaBusy = "true";
  try {
    await work;
  } catch (error) {
    if (view === awaited) hooks.fail(error);
  }
  if (!--numWaits && view) $("#panes").ariaBusy = "false";
}

const update = () => whileBusy(draw());

/** Fetch the lines again in the planes through a `box` of voxels, or in all without one. With null no voxel has changed. */
export function redrawLines(box) {
  if (!view) return;
  if (box !== null) inUse().forEach(pane => pane.outdateLines(box));
  hasNewEdit = true;
  return update();
}

/** Set the clicks that the next drawing shows. */
export function showClicks(given) {
  clicks = given;
}

function readOut(voxel, found) {
  const sides = found.mm?.map((mm, axis) => `${Math.abs(mm).toFixed(1)} ${["LR", "PA", "IS"][axis][Number(mm >= 0)]}`);
  const indices = layout.shape[2] === 1 ? `Pixel ${voxel.slice(0, 2).join(", ")}` : `Voxel ${voxel.join(", ")}`;
  $("#readout").textContent = [
    indices, sides && `${sides.join(", ")} mm`, found.structures.join(", ") || "background",
    ...["value", ...MAPS].map(name => name in found && `${name} ${figure(found[name])}`),
    layout.tilt > 1 && `The planes are the scan's own, tilted by up to ${layout.tilt}°.`,
    areAllHidden() && "All layers are hidden: press H.",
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

function goTo(voxel, place = -1, middle = voxel) {
  Object.assign(view, {voxel, place});
  inUse().forEach(pane => pane.centreOn(middle));
  return update();
}

/** Make a structure or a lesion stand out, and go to it. With neither, show the whole case again. */
export function showChosen({structure, lesion, title, colour}) {
  const asked = view, hadChosen = Boolean(asked?.structure);
  if (!asked) return;
  Object.assign(asked, {structure, lesion});
  revealOutline(structure);
  prepareClicks();
  $("#chosen").hidden = !structure;
  $("#chosen").replaceChildren(swatch(colour), title);
  if (!structure) {
    if (hadChosen) asked.span = spanOfCase();
    return goTo(asked.voxel, asked.place);
  }
  return whileBusy(json("place", {...asked.source, structure, lesion}).then(({voxel, middle, extent, remark}) => {
    if (view !== asked || asked.structure !== structure || asked.lesion !== lesion) return;
    $("#chosen").replaceChildren(swatch(colour), remark || title);
    if (extent) view.span = Math.max((lesion ? 3 : 1.6) * extent, lesion ? MIN_LESION_SPAN : MIN_FIRST_SPAN, panes[0].wholeSpan / 10);
    return voxel ? goTo(voxel, -1, middle ?? voxel) : update();
  }));
}

/** Have the server read the probabilities ahead, for a reader who corrects by clicks. Any fault of theirs is told at the click. */
function prepareClicks() {
  usesClicks ||= ["inside", "outside"].includes($("#panes").dataset.tool);
  if (usesClicks) json("prepare", {...view.source, structure: view.structure}).catch(() => {});
}

function nextPlace(step) {
  const count = layout.places.length, place = view.place < 0 ? 0 : (view.place + step + count) % count;
  goTo(layout.places[place], place);
}

function showSlice(pane, index) {
  const {axis} = pane.plane;
  view.voxel = view.voxel.with(axis, Math.max(0, Math.min(layout.shape[axis] - 1, index)));
  update();
}

const scroll = (pane, step) => showSlice(pane, view.voxel[pane.plane.axis] + step);

function zoom(factor) {
  view.span = Math.max(MIN_SPAN, Math.min(view.span, wholeSpan()) / factor);
  goTo(view.voxel, view.place);
}

function activate(pane) {
  activePane = pane;
  panes.forEach(one => one.element.classList.toggle("active", one === pane));
}

function setCrosshair(voxel) {
  view.voxel = voxel;
  inUse().forEach(pane => pane.keepInSight(voxel));
}

function stepCrosshair(steps) {
  setCrosshair(activePane.stepped(view.voxel, steps));
  update().then(() => view && showBrush());
}

/** Draw the brush's circle at the crosshair of the active pane, where Enter would use it, or at a `voxel`. */
function showBrush(voxel = view.voxel) {
  inUse().forEach(pane => pane.drawBrush(voxel, pane === activePane ? brushRadius() : 0));
}

async function chooseAtCrosshair() {
  const asked = view;
  await update();
  if (view === asked && structuresAtCrosshair.length) hooks.choose(structuresAtCrosshair.at(-1));
}

function drag(pane, event) {
  const moved = [event.movementX, event.movementY];
  if (event.buttons === 2) {
    const [low, high] = view.window, width = (high - low) * Math.exp(moved[0] / 200), middle = (low + high) / 2 + moved[1] * width / 300;
    view.window = [middle - width / 2, middle + width / 2];
    $("#window").selectedIndex = -1;
  } else if (event.buttons === 4 || event.shiftKey) {
    pane.pan(moved);
  } else if (isEditing()) {
    return dragTo(pane.voxelAt(event, view.voxel));
  } else {
    setCrosshair(pane.voxelAt(event, view.voxel));
  }
  update();
}

function pressOn(pane, event) {
  activate(pane);
  pane.element.setPointerCapture(event.pointerId);
  if (!isEditing() || event.buttons !== 1 || event.shiftKey) return drag(pane, event);
  if (!pane.isOnScan(event)) return;
  // With the edit's result, the other planes then show what it has done there.
  setCrosshair(pane.voxelAt(event, view.voxel));
  press(pane, view.voxel);
}

const whenOpen = action => event => view && action(event);
const whenDrawn = action => event => isDrawn && action(event);
const allOf = (keys, when) => Object.fromEntries(Object.entries(keys).map(([key, action]) => [key, when(action)]));

export const imageKeys = {
  ...allOf({
    ...layerKeys,
    "d": event => nextPlace(event.shiftKey ? -1 : 1),
    "arrowup": () => scroll(activePane, 1), "arrowdown": () => scroll(activePane, -1),
    "pageup": () => scroll(activePane, 10), "pagedown": () => scroll(activePane, -10),
    "+": () => zoom(ZOOM_STEP), "=": () => zoom(ZOOM_STEP), "-": () => zoom(1 / ZOOM_STEP), "0": () => zoom(0),
    "w": () => chooseWindow(Object.keys(windows())[($("#window").selectedIndex + 1) % $("#window").length]),
  }, whenOpen),
  ...allOf({
    ...editingKeys,
    "shift+arrowleft": () => stepCrosshair([-1, 0]), "shift+arrowright": () => stepCrosshair([1, 0]),
    "shift+arrowup": () => stepCrosshair([0, -1]), "shift+arrowdown": () => stepCrosshair([0, 1]),
    "q": () => { activate(inUse()[(inUse().indexOf(activePane) + 1) % inUse().length]); showBrush(); },
    "enter": () => isEditing() ? applyAt(activePane, view.voxel) : chooseAtCrosshair(),
  }, whenDrawn),
};

function setUpPane(pane) {
  const target = pane.element;
  let turned = 0;
  $("#panes").append(target);
  target.oncontextmenu = event => event.preventDefault();
  target.onpointerdown = whenDrawn(event => { if (event.target !== pane.slider) pressOn(pane, event); });
  target.onpointermove = whenDrawn(event => {
    activate(pane);
    if (target.hasPointerCapture(event.pointerId)) drag(pane, event);
    showBrush(pane.voxelAt(event, view.voxel));
  });
  target.onpointerup = target.onpointercancel = lift;
  target.onpointerleave = whenDrawn(() => pane.drawBrush(view.voxel, 0));
  target.ondblclick = whenDrawn(event => isEditing() || event.target === pane.slider || chooseAtCrosshair());
  pane.slider.oninput = whenOpen(() => showSlice(pane, Number(pane.slider.value)));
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

/** `fail` takes an error of the server's, and `addNotices` what it has since found out about the case.
 *  `edit` sends an edit of the outline, and `choose` takes the name of a structure. */
export function setUpImages(given) {
  hooks = given;
  setUpLayers({update, whileBusy, onListed: drawTake});
  setUpEditing({
    edit: body => { revealOutline(); return hooks.edit(body); },
    onTool: () => { revealOutline(); prepareClicks(); showBrush(); update(); },
    onBrush: showBrush,
  });
  panes.forEach(setUpPane);
  new ResizeObserver(() => isDrawn && goTo(view.voxel, view.place)).observe($("#panes"));
  const buttons = {"#next-place": "d", "#zoom-in": "+", "#zoom-out": "-", "#zoom-fit": "0"};
  for (const [selector, key] of Object.entries(buttons)) $(selector).onclick = imageKeys[key];
  $("#window").onchange = ({target}) => { chooseWindow(target.value); target.blur(); };
  $("#channel").onchange = ({target}) => { view.channel = target.selectedIndex; chooseWindow(chosenWindow); target.blur(); };
  $("#opacity").oninput = update;
}
