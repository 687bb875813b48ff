// The lists of the open case's structures and lesions, from which the reader chooses what to look at.

import {$, amount, chance, element, interval, markOf, score, swatch} from "./page.js";

// With more structures, only the chosen one shows its figures, and the list can be searched.
const FEW_STRUCTURES = 6;
const LESIONS_A_PAGE = 100;

const small = (...content) => content.some(Boolean) && element("small", "", ...content);
const figures = (...texts) => small(...texts.filter(Boolean).flatMap((text, index) => [index && " · ", element("span", "figure", text)]));

/** The model's structures, and then those that it has found only in other cases, as far as the search leaves them. */
export function listedStructures({structures, missed}) {
  const search = $("#structure-search").value.trim().toLowerCase();
  return [...structures, ...missed].filter(one => one.structure.toLowerCase().includes(search));
}

function choice(isChosen, mark, onclick, ...content) {
  const button = element("button", "", element("span", "mark", markOf(mark)), ...content);
  return Object.assign(button, {ariaCurrent: String(isChosen), onclick});
}

function sizeOf(one) {
  if (one.size === null) return "no size";
  return one.size?.value ? amount(one.size) : one.is_corrected ? "removed" : "not found";
}

function details(one, summary, isChosen) {
  const has = name => (one[name] ?? null) !== null, level = summary.interval_level, count = one.lesion_count;
  const hasRange = one.size && (one.size.low !== null || one.size.value && one.size.spread && !level);
  const quality = has("expected_dice") ? `expected Dice ${score(one.expected_dice)}`
    : has("agreement") ? `agreement ${score(one.agreement)}` : has("confidence") && `confidence ${score(one.confidence)}`;
  return [
    figures(
      sizeOf(one) + (hasRange ? ` (${interval(one.size, level)})` : ""), quality, has("dice") && `Dice ${score(one.dice)}`,
      count && `${count.value} lesion(s)${count.low === null ? "" : `, truly ${count.low} to ${count.high}`}`,
      has("p_missed") && `chance of a missed one ${chance(one.p_missed)}`,
    ),
    one.findings && small(element("span", "finding", one.findings)),
    // An audit gives each structure a reason, even one that nothing speaks against.
    (isChosen || !has("suspicion")) && !one.is_corrected && one.reason && one.reason !== summary.reason && small(element("strong", "review", "review"), `: ${one.reason}`),
  ];
}

export function drawStructures({summary, structure, lesion}, choose) {
  const areMany = summary.structures.length + summary.missed.length > FEW_STRUCTURES;
  const markOn = name => Object.hasOwn(summary.marks, name) ? summary.marks[name] : {};
  $("#structure-search").hidden = !areMany;
  $("#structures").replaceChildren(
    choice(!structure && !lesion, markOn(""), () => choose(""), "Whole case"),
    ...listedStructures(summary).map(one => {
      const name = one.structure, isChosen = name === structure && !lesion;
      const brief = [element("span", "brief", sizeOf(one)), one.findings && element("span", "brief finding", one.findings.split(":")[0])];
      return choice(
        isChosen, markOn(name), () => choose(name), swatch(one.colour), name,
        one.is_corrected && element("span", "brief corrected", "corrected"), ...areMany && !isChosen ? brief : details(one, summary, isChosen),
      );
    }),
  );
}

export const lesionName = one => `${one.is_candidate ? "Candidate" : "Lesion"} ${one.lesion}`;

export function drawLesions({summary, lesions, lesion}, choose) {
  $("#lesion-list").hidden = !lesions.length;
  const chosen = Math.max(0, lesions.findIndex(one => one.lesion === lesion)), start = chosen - chosen % LESIONS_A_PAGE;
  const numCandidates = lesions.filter(one => one.is_candidate).length, end = start + LESIONS_A_PAGE;
  $("#lesion-count").textContent = `${lesions.length - numCandidates} found${numCandidates ? `, ${numCandidates} perhaps missed` : ""}`;
  const pageAt = (index, text) => index in lesions && choice(false, {}, () => choose(lesions[index].structure, lesions[index].lesion), text);
  const buttons = lesions.slice(start, end).map(one => choice(
    one.lesion === lesion, summary.lesion_marks[one.lesion], () => choose(one.structure, one.lesion),
    swatch(one.colour, one.is_candidate), lesionName(one),
    figures(
      summary.structures.length > 1 && one.structure, amount(one.size),
      one.p_true !== null ? `true with a chance of ${chance(one.p_true)}` : one.mean_probability !== null && `mean probability ${score(one.mean_probability)}`,
      one.is_dropped && "dropped by --max_false_share", one.is_true !== null && (one.is_true ? "in the truth" : "not in the truth"),
    ),
  ));
  $("#lesions").replaceChildren(...[pageAt(start - 1, `The ${start} before…`), ...buttons, pageAt(end, `${lesions.length - end} more…`)].filter(Boolean));
}

export function scrollToChosen() {
  for (const list of [$("#structures"), $("#lesions")]) {
    const button = list.querySelector("[aria-current=true]");
    if (button) list.scrollTop = button.offsetTop - Math.max(0, list.clientHeight - button.clientHeight) / 2;
  }
}
