// The tools that correct an outline. The server changes and saves the voxels, and the planes then fetch their lines.

import {offeredOutline} from "./layers.js";
import {$, figure, run} from "./page.js";

const TOOLS = {v: "look", i: "inside", o: "outside", b: "brush", e: "eraser", x: "remove", "shift+x": "relabel"};
const HINTS = {
  inside: "Click in the middle of what the outline lacks. It follows along the doubtful stretch.",
  outside: "Click in the middle of what should be left out. The outline withdraws along the doubtful stretch.",
  brush: "Drag to add. A neighbour is painted over only if you start in it.",
  eraser: "Drag to take away.",
  remove: "Click a piece to remove it in all slices.",
  relabel: "Click a piece of another structure to give it to the chosen one.",
};
// In units of the grid's finest side. The first is one voxel.
const RADII = [0, 1, 1.5, 2.3, 3.2, 4.2, 6.2, 8.2, 12, 16, 24, 32, 48, 64];
// A longer stroke is sent in parts, since the server limits a request's size.
const MAX_STROKE_VOXELS = 2000;

let tool = "look", stroke = null, layout = null, hooks;

const isBrush = () => tool === "brush" || tool === "eraser";
const radius = () => Math.min(RADII[$("#radius").value], run.max_radius);

export const isEditing = () => tool !== "look";

/** The radius of the circle that shows the brush, or 0 for any other tool. */
export const brushRadius = () => isBrush() ? Math.max(radius(), 0.5) : 0;

/** A case opens with the tool that changes nothing, and with a brush that suits what is in sight. */
export function openEditing(shownLayout, span) {
  if (String(shownLayout.shape.map(Math.log2).map(Math.round)) !== String(layout?.shape.map(Math.log2).map(Math.round))) {
    $("#radius").value = Math.max(1, RADII.findLastIndex(one => one <= span / 40));
  }
  [layout, tool, stroke] = [shownLayout, "look", null];
  drawTools();
}

function drawTools() {
  for (const button of $("#tool-buttons").children) button.ariaPressed = String(button.dataset.tool === tool);
  $("#panes").dataset.tool = tool;
  $("#brush-options").hidden = !isBrush();
  $("#ball-choice").hidden = layout.planes.length === 1;
  const width = 2 * Math.floor(radius()) + 1;
  $("#brush-width").textContent = layout.unit_mm ? `${Number(figure(width * layout.unit_mm))} mm` : `${width} pixels`;
  $("#hint").textContent = HINTS[tool] ?? "";
}

/** Enable undo, redo and the return to the model's outline as the server's `summary` of the case allows. */
export function drawHistory({undo, redo, is_corrected}) {
  Object.assign($("#undo"), {disabled: !undo, title: undo && `Undo the ${undo}`});
  Object.assign($("#redo"), {disabled: !redo, title: redo && `Redo the ${redo}`});
  $("#revert").disabled = !is_corrected;
}

export function drawTake() {
  $("#take").hidden = !offeredOutline();
  $("#take span").textContent = `Take ${offeredOutline()?.name}`;
}

function chooseTool(name) {
  tool = name;
  drawTools();
  hooks.onTool();
}

function resizeBrush(step) {
  $("#radius").value = Number($("#radius").value) + step;
  drawTools();
  hooks.onBrush();
}

const brushOf = pane => ({axis: pane.plane.axis, radius: radius(), is_ball: $("#ball").checked});

/** Use the tool at one voxel of a pane. */
export function applyAt(pane, voxel) {
  hooks.edit({tool, voxels: [voxel], ...brushOf(pane)});
}

/** Press the tool on a voxel. A brush is dragged on until `lift`. */
export function press(pane, voxel) {
  if (!isBrush()) return applyAt(pane, voxel);
  stroke = {pane, edit: {tool, voxels: [], ...brushOf(pane)}, preview: pane.newStroke(tool, brushRadius())};
  dragTo(voxel);
}

export function dragTo(voxel) {
  if (!stroke) return;
  const {pane, edit: {voxels, axis}, preview} = stroke, last = voxels.at(-1);
  if (String(voxel) === String(last)) return;
  // The wheel may have turned to another slice under the brush.
  if (last && (voxel[axis] !== last[axis] || voxels.length === MAX_STROKE_VOXELS)) {
    lift();
    press(pane, last.with(axis, voxel[axis]));
    return dragTo(voxel);
  }
  voxels.push(voxel);
  preview.extend(voxel);
}

export function lift() {
  if (stroke) hooks.edit(stroke.edit).finally(stroke.preview.remove);
  stroke = null;
}

function take() {
  if (offeredOutline()) return hooks.edit({tool: "take", number: offeredOutline().number});
  $("#edit-state").textContent = layout.layers.includes("outlines") ? "Press P first, to show the plausible outline to take."
    : "No other outline is shown that could be taken.";
}

export const editingKeys = {
  ...Object.fromEntries(Object.entries(TOOLS).map(([key, name]) => [key, () => chooseTool(name)])),
  "shift+b": () => { $("#ball").checked = !$("#ball").checked; if (!isBrush()) chooseTool("brush"); },
  "[": () => resizeBrush(-1), "]": () => resizeBrush(1), ",": () => resizeBrush(-1), ".": () => resizeBrush(1),
  "z": event => hooks.edit({tool: event.shiftKey ? "redo" : "undo"}), "y": () => hooks.edit({tool: "redo"}),
  "t": take, "m": () => hooks.edit({tool: "revert"}),
};

/** `edit` sends an edit, and settles when its result is drawn. `onTool` and `onBrush` are told of a new tool or size. */
export function setUpEditing(given) {
  hooks = given;
  for (const button of $("#tool-buttons").children) button.onclick = () => chooseTool(button.dataset.tool);
  for (const name of ["undo", "redo", "revert"]) $(`#${name}`).onclick = () => hooks.edit({tool: name});
  $("#take").onclick = take;
  $("#radius").max = RADII.length - 1;
  $("#radius").oninput = () => resizeBrush(0);
}
