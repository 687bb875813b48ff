// What both screens share: asking the server, and making elements. Text only ever goes in as text.

export const $ = selector => document.querySelector(selector);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

/** Throws the server's message, with its `status`. */
export async function request(path, query = {}, options = {}) {
  let response;
  try {
    response = await fetch(`${path}?${new URLSearchParams(query)}`, options);
  } catch {
    throw new Error("The viewer does not answer. Start monai-uq review again, and open the address that it prints.");
  }
  if (!response.ok) throw Object.assign(new Error(await response.text()), {status: response.status});
  return response;
}

export const json = async (...parts) => (await request(...parts)).json();

export function showAlert(message) {
  Object.assign($("#alert"), {textContent: message, hidden: !message});
}

/** The run's name, structures, legend and palette. It is filled in at the start. */
export const run = {};

export function terms(names) {
  return names.map(name => element("div", "", element("dt", "", run.legend[name][0]), element("dd", "", run.legend[name][1])));
}

/** Three significant digits or more, and no exponent. */
export function figure(value) {
  const digits = 2 - Math.floor(Math.log10(Math.abs(value) || 100));
  return value.toFixed(Math.max(0, Math.min(4, digits)));
}

export const score = value => value === null ? "" : value.toFixed(2);

export const lowerBound = row => row.expected_dice_low === null ? "" : `at least ${score(row.expected_dice_low)}`;

export const chance = value => value === null ? "" : value < 0.01 ? "<1%" : value > 0.99 ? ">99%" : `${Math.round(100 * value)}%`;

const inUnit = (value, {unit}) => unit === "pixels" ? Math.round(value) : figure(value);

export const amount = size => size ? `${size.is_cut_off ? "at least " : ""}${inUnit(size.value, size)}\u00a0${size.unit}` : "";

export function interval(size, level) {
  if (!size) return "no interval";
  if (size.low === null) return size.spread && !level ? `no interval; spread ${figure(size.spread)}` : "no interval";
  const kind = !size.calibrated ? "uncalibrated" : level ? `${Number((100 * level).toFixed(1))}%` : "interval";
  const isOutside = size.value < size.low || size.value > size.high;
  return `${kind}: ${inUnit(size.low, size)} to ${inUnit(size.high, size)}${isOutside ? ", the model's bias removed" : ""}`;
}

export function swatch(colour, isCandidate = false) {
  const made = element("span", isCandidate ? "swatch candidate" : "swatch");
  if (!isCandidate) made.style.background = colour ?? "none";
  return made;
}

export function markOf({mark, stale} = {}) {
  if (!mark) return "";
  if (stale === null) return element("span", "stale", `${mark}, being checked`);
  return stale ? element("span", "stale", `stale (was ${mark})`) : element("span", mark, mark);
}

/** `work` never runs twice at once. Calls that come meanwhile lead to one more run, and wait for it. */
export function coalesced(work) {
  let running = Promise.resolve(), waiting = null;
  return () => waiting ??= running.catch(() => {}).then(() => {
    waiting = null;
    return running = work();
  });
}
