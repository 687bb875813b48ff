// One plane of a case. NiiVue draws its scan and its map, and an SVG on top holds the lines.

import {element, json, request, run} from "./page.js";

const NIFTI_HEADER_BYTES = 352, CROSSHAIR_GAP = 9, CLICK_RADIUS = 6;
// A key moves the crosshair by one voxel, or by about so many of the page's pixels where voxels are smaller.
const STEP_PIXELS = 5;
// The lower colours fade out, so that the scan shows wherever there is little doubt.
const FADING_BELOW_MINIMUM = 2, FADING_LEVEL = 170;
// The top of the scale is nearly opaque. No variance gets there, but a whole organ may be disputed.
const DISAGREEMENT_OPACITY = 0.55;
const OPTIONS = {
  sliceType: 0, interactive: false, crosshairWidth: 0, isOrientationTextVisible: false, isNearestInterpolation: true,
  isResizeCanvas: false, loadingText: "", logLevel: "error",
};

function svg(tag, attributes = {}) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** The report's colours. */
function varianceColours() {
  const I = run.palette.map((_, index) => Math.round(255 * index / (run.palette.length - 1)));
  const [R, G, B] = [0, 1, 2].map(channel => run.palette.map(colour => colour[channel]));
  return {R, G, B, I, A: I.map(level => level && 255)};
}

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/** Positions are pairs: across, then down. Lengths are in units of the grid's finest side, or in the page's pixels. */
export class Pane {
  constructor() {
    this.canvas = element("canvas");
    this.lines = svg("g");
    this.crosshair = svg("path", {class: "crosshair"});
    this.letters = [0, 1, 2, 3].map(() => element("b"));
    this.caption = element("span", "caption");
    this.ruler = element("span", "ruler");
    this.count = element("span", "count");
    this.clicks = svg("svg");
    this.brush = svg("circle", {class: "brush"});
    this.slider = Object.assign(element("input"), {type: "range", min: 0, ariaLabel: "Slice"});
    this.drawing = svg("svg");
    this.drawing.append(this.lines, this.crosshair, this.clicks, this.brush);
    this.element = element("div", "pane", this.canvas, this.drawing, ...this.letters, this.caption, this.ruler, this.count, this.slider);
  }

  async attach(Niivue) {
    if (!this.canvas.getContext("webgl2", {antialias: false})) {
      throw new Error("This browser cannot draw scans, since WebGL 2 is turned off. Turn it on, or use another browser.");
    }
    this.niivue = new Niivue(OPTIONS);
    // By itself, NiiVue keeps a zoomed slice within the frame of the whole one. Without a frame it fills the canvas.
    this.niivue.draw2D = (_, sliceType) => this.niivue.draw2DMain([0, 0, 0, 0], sliceType);
    await this.niivue.attachToCanvas(this.canvas, false);
    this.niivue.addColormap("variance", varianceColours());
  }

  /** `plane` is one of the layout's, or undefined if a 2D image leaves this pane unused. */
  setPlane(plane, layout) {
    Object.assign(this, {plane, layout, fetched: {}, centre: null, numEdits: 0});
    this.element.hidden = !plane;
    if (!plane) return;
    this.counts = plane.axes.map(axis => layout.shape[axis]);
    this.extent = this.counts.map((count, side) => count * plane.pixel[side]);
    this.letters.forEach((letter, side) => letter.textContent = plane.letters[side] ?? "");
    Object.assign(this.slider, {max: layout.shape[plane.axis] - 1, hidden: layout.planes.length === 1});
    Object.assign(this.count, {textContent: `${layout.shape[plane.axis]} slices`, hidden: this.slider.hidden});
    this.brush.setAttribute("r", 0);
  }

  /** So that the lines are fetched again, if the slice lies in a `box` of voxels that has changed or there is none. */
  outdateLines(box) {
    const [start, stop] = box?.[this.plane.axis] ?? [0, Infinity];
    if (start <= this.index && this.index < stop) this.numEdits++;
  }

  /** Fetch what has changed, and return a function that shows it: lines must never lie on another slice's scan. */
  async fetchSlice(state) {
    const slice = {...state.source, axis: this.plane.axis, index: state.voxel[this.plane.axis]}, {fetched} = this;
    this.index = slice.index;
    const wanted = {
      "scan.nii": {...slice, channel: state.channel},
      "map.nii": {...slice, layers: state.maps},
      "lines": {...slice, layers: state.lines, structure: state.structure, lesion: state.lesion, edits: this.numEdits},
    };
    const [scan, variance, lines] = await Promise.all(Object.entries(wanted).map(async ([path, query]) => {
      if (fetched[path] === JSON.stringify(query)) return null;
      return path === "lines" ? json(path, query) : (await request(path, query)).arrayBuffer();
    }));
    return async () => {
      const isNew = !fetched.lines || fetched.channel !== state.channel, style = JSON.stringify([state.window, state.opacity]);
      await this.setVolumes(scan, variance, isNew);
      this.needsPaint ||= Boolean(scan || variance || fetched.style !== style);
      this.paths = lines?.paths ?? this.paths;
      if (lines || fetched.singled !== JSON.stringify(state.singled)) this.drawLines(state.singled);
      for (const [path, query] of Object.entries(wanted)) fetched[path] = JSON.stringify(query);
      Object.assign(fetched, {channel: state.channel, style, singled: JSON.stringify(state.singled)});
      this.caption.textContent = this.slider.hidden ? this.plane.name : `${this.plane.name || "Slice"} ${slice.index}`;
      if (!this.slider.matches(":active")) this.slider.value = slice.index;
      return lines?.notices ?? [];
    };
  }

  /** `singled` has by layer the number of the one outline that is shown, or 0 for all. */
  drawLines(singled) {
    const shown = this.paths.filter(({layer, number}) => !singled[layer] || singled[layer] === number);
    this.lines.replaceChildren(...shown.flatMap(({layer, colour, path, emphasis, number}) => {
      const line = svg("path", {class: [layer, emphasis, singled[layer] && "singled"].filter(Boolean).join(" "), d: path});
      if (colour) line.setAttribute("stroke", colour);
      // Raters who agree would otherwise hide each other's dashes.
      if (layer === "truth") line.setAttribute("stroke-dashoffset", 2.3 * number);
      // A dark edge keeps a line apart from the map and from the other lines.
      if (emphasis === "chosen") return [svg("path", {class: "casing", d: path, color: colour}), line];
      const isOnBrightMap = this.layout.scale === "disagreement" && ["outline", "opinion"].includes(layer);
      return singled[layer] || isOnBrightMap || emphasis ? [svg("path", {class: `casing under-${emphasis || layer}`, d: path}), line] : line;
    }));
  }

  async setVolumes(scan, variance, isNew) {
    const {niivue} = this;
    this.files = [scan ?? this.files[0], variance ?? this.files[1]];
    if (isNew) {
      await niivue.loadVolumes(this.files.map((url, index) => ({url, name: `${index}.nii`})));
      niivue.volumes[1].setColormap("variance");
      return;
    }
    // Much quicker than to load them anew.
    [scan, variance].forEach((file, index) => {
      const {img} = niivue.volumes[index];
      if (file) img.set(new img.constructor(file, NIFTI_HEADER_BYTES));
    });
  }

  paint({window, opacity}) {
    const [scan, variance] = this.niivue.volumes;
    [scan.cal_min, scan.cal_max] = window;
    if (this.layout.scale === "disagreement") opacity *= DISAGREEMENT_OPACITY;
    Object.assign(variance, {colormapType: FADING_BELOW_MINIMUM, cal_min: FADING_LEVEL, cal_max: 255, opacity});
    this.niivue.updateGLVolume();
  }

  /** The length that the pane's shorter side would show of the whole slice. */
  get wholeSpan() {
    return Math.min(...this.size) / this.wholeScale;
  }

  get size() {
    return [this.element.clientWidth, this.element.clientHeight];
  }

  get wholeScale() {
    return Math.min(...this.size.map((pixels, side) => pixels / this.extent[side]));
  }

  /** Of a voxel's middle, from the slice's top left corner. */
  positionOf(voxel) {
    return this.plane.axes.map((axis, side) => {
      const index = this.plane.steps[side] > 0 ? voxel[axis] : this.counts[side] - 1 - voxel[axis];
      return (index + 0.5) * this.plane.pixel[side];
    });
  }

  /** Of a voxel's middle, in the page's pixels from the pane's top left corner. */
  pixelsOf(voxel) {
    return this.positionOf(voxel).map((along, side) => this.corner[side] + along * this.scale);
  }

  isOnScan({clientX, clientY}) {
    const {left, top} = this.element.getBoundingClientRect();
    return [clientX - left, clientY - top].every((pixels, side) =>
      pixels >= this.corner[side] && pixels < this.corner[side] + this.extent[side] * this.scale);
  }

  /** `voxel`, moved by a step to the right and down. Each of the `steps` is -1, 0 or 1. */
  stepped(voxel, steps) {
    const moved = [...voxel];
    this.plane.axes.forEach((axis, side) => {
      const count = Math.max(1, Math.floor(STEP_PIXELS / this.scale / this.plane.pixel[side]));
      moved[axis] = clamp(voxel[axis] + count * steps[side] * this.plane.steps[side], 0, this.counts[side] - 1);
    });
    return moved;
  }

  /** `voxel`, moved within this plane to where a pointer is. */
  voxelAt({clientX, clientY}, voxel) {
    const {left, top} = this.element.getBoundingClientRect(), moved = [...voxel];
    [clientX - left, clientY - top].forEach((pixels, side) => {
      const last = this.counts[side] - 1;
      const index = clamp(Math.floor((pixels - this.corner[side]) / this.scale / this.plane.pixel[side]), 0, last);
      moved[this.plane.axes[side]] = this.plane.steps[side] > 0 ? index : last - index;
    });
    return moved;
  }

  /** So that the next `place` has a voxel in the middle. */
  centreOn(voxel) {
    this.centre = this.positionOf(voxel);
  }

  /** Centre on a voxel only if it is out of sight, since a picture that moves under the pointer cannot be corrected. */
  keepInSight(voxel) {
    if (this.corner && this.pixelsOf(voxel).some((pixels, side) => pixels < 0 || pixels > this.size[side])) this.centreOn(voxel);
  }

  pan(pixels) {
    this.centre = this.centre?.map((position, side) => position - pixels[side] / this.scale);
  }

  /** Draw the slice, zoomed so that the shorter side shows the state's `span`, and the crosshair. */
  place(state) {
    const {voxel, span} = state, {size, niivue} = this, position = this.positionOf(voxel), zoom = Math.max(1, this.wholeSpan / span);
    if (!size[0] || !size[1]) return;
    this.scale = zoom * this.wholeScale;
    this.centre = (this.centre ?? position).map((wanted, side) => {
      const half = Math.min(size[side] / this.scale, this.extent[side]) / 2;
      return clamp(wanted, half, this.extent[side] - half);
    });
    this.corner = this.centre.map((centre, side) => size[side] / 2 - centre * this.scale);

    const [width, height] = size.map(pixels => Math.round(pixels * devicePixelRatio));
    if (this.canvas.width !== width || this.canvas.height !== height) Object.assign(this.canvas, {width, height});
    Object.assign(this.canvas.style, {width: `${size[0]}px`, height: `${size[1]}px`});
    // NiiVue's slice is centred on its origin, and its second axis runs upwards.
    const [right, down] = this.centre.map((centre, side) => (centre - this.extent[side] / 2) * zoom);
    niivue.scene.pan2Dxyzmm = [-right, down, 0, zoom];
    // Without a graphics card, each drawing counts.
    const framing = String([width, height, right, down, zoom]);
    if (this.needsPaint) this.paint(state);
    else if (framing !== this.framing) niivue.drawScene();
    Object.assign(this, {framing, needsPaint: false});

    this.lines.setAttribute("transform", `translate(${this.corner}) scale(${this.plane.pixel.map(side => side * this.scale)})`);
    const [x, y] = this.pixelsOf(voxel), gap = CROSSHAIR_GAP;
    this.crosshair.setAttribute("d", `M${x} ${y}m${-gap} 0H0M${x + gap} ${y}H${size[0]}M${x} ${y - gap}V0M${x} ${y + gap}V${size[1]}`);
    this.drawClicks(state.clicks.filter(click => click.voxel[this.plane.axis] === voxel[this.plane.axis]));
    this.drawRuler();
  }

  drawClicks(clicks) {
    this.clicks.replaceChildren(...clicks.flatMap(({voxel, is_inside}) => {
      const [cx, cy] = this.pixelsOf(voxel), sign = `M${cx - 3.5} ${cy}h7${is_inside ? `M${cx} ${cy - 3.5}v7` : ""}`;
      return [svg("circle", {class: is_inside ? "inside" : "outside", cx, cy, r: CLICK_RADIUS}), svg("path", {class: "sign", d: sign})];
    }));
  }

  drawBrush(voxel, radius) {
    if (!this.corner) return;
    const [cx, cy] = this.pixelsOf(voxel);
    for (const [name, value] of Object.entries({cx, cy, r: radius * this.scale})) this.brush.setAttribute(name, value);
  }

  /** A trace of the brush, which stands in for its stroke until the server has answered. */
  newStroke(tool, radius) {
    const trace = svg("path", {class: `stroke ${tool}`, d: ""});
    trace.style.strokeWidth = 2 * radius * this.scale;
    this.drawing.append(trace);
    const extend = voxel => trace.setAttribute("d", `${trace.getAttribute("d") || `M${this.pixelsOf(voxel)}`}L${this.pixelsOf(voxel)}`);
    return {extend, remove: () => trace.remove()};
  }

  drawRuler() {
    const unit = this.layout.unit_mm ?? 1, longest = 110 / this.scale * unit, power = 10 ** Math.floor(Math.log10(longest));
    const length = power * [5, 2, 1].find(step => step * power <= longest * 1.001);
    this.ruler.textContent = `${Number(length.toPrecision(1))} ${this.layout.unit_mm ? "mm" : "pixels"}`;
    this.ruler.style.width = `${length / unit * this.scale}px`;
  }
}
