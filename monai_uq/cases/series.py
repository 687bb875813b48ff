"""Cases that are DICOM series: their phases, choosing among a study's, and the labels that were drawn on them."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.cases.folders import find_dicom_labels
from monai_uq.io.dicom import stack_at
from monai_uq.io.dicom_files import listing_at, series_at
from monai_uq.io.dicom_headers import DicomLabel, Slice
from monai_uq.io.dicom_labels import images_drawn_on
from monai_uq.io.images import has_dicom_name, open_image

logger = logging.getLogger(__name__)


def split_phases(cases: Sequence[Case], any_fourth_axis: bool = False) -> list[Case]:
    """Return a case such as ``NAME_phase01`` for each phase of a series, or with ``any_fourth_axis`` of a 4D file."""
    split: list[Case] = []
    for case in cases:
        count = 1
        if len(case.images) == 1 and case.phase is None and (any_fourth_axis or has_dicom_name(case.images[0])):
            with suppress(InputError):  # It is named when its case is loaded.
                count = open_image(case.images[0]).volumes
        digits = max(2, len(str(count)))
        phases = [replace(case, name=f"{case.name}_phase{phase + 1:0{digits}}", phase=phase) for phase in range(count)]
        split += phases if count > 1 else [case]
    return split


def pick_series(cases: Sequence[Case], description: str | None) -> list[Case]:
    """Return the cases without those DICOM series whose description lacks this text. None keeps them all."""
    if description is not None:
        cases = [_of_a_shared_folder(case, description) for case in cases]
    studies: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for case in cases:
        for first in _slices_of(case)[:1] if len(case.images) == 1 else ():
            studies[first.patient, first.study][case.name] = first.description
    if description is None:
        several = [sorted(set(study.values())) for study in studies.values() if len(set(study.values())) > 1]
        if several:
            logger.warning(
                "%d of the studies hold several series, such as %s, and each is a case. Pick by description with "
                "--series.",
                len(several),
                ", ".join(map(repr, several[0])),
            )
        return list(cases)
    picked = {name for study in studies.values() for name in _fitting(study, description)}
    if not picked:
        found = sorted({text for study in studies.values() for text in study.values()})
        among = f"the descriptions are {', '.join(map(repr, found[:20]))}" if found else "no case is one DICOM series"
        raise InputError(f"series is {description!r}, but {among}. Give a part of a series' description.")
    lacking = [next(iter(study)) for study in studies.values() if picked.isdisjoint(study)]
    if lacking:
        logger.warning("No series is called %r in the studies of %s.", description, ", ".join(lacking))
    others = {name for study in studies.values() for name in study} - picked
    return [case for case in cases if case.name not in others]


def labels_drawn_on(cases: Sequence[Case], folder: Path, skipped: Collection[str] = ()) -> dict[str, list[DicomLabel]]:
    """Return, by case, the Segmentations and RT Structure Sets below a folder that refer to its series.

    One that names no series belongs to those in its frame of reference.
    """
    labels = {label.instance: label for label in find_dicom_labels(folder, skipped)}.values()
    cases_of: dict[str, dict[str, Case]] = defaultdict(dict)
    for case in cases if labels else ():
        for uid in {uid for plane in _slices_of(case) for uid in (plane.series, plane.space)}:
            cases_of[uid][case.name] = case
    drawn = defaultdict(list)
    for label in labels:
        own = {name: case for uid in label.series or label.spaces for name, case in cases_of[uid].items()}
        has_phases = any(case.phase is not None for case in own.values())
        images = images_drawn_on(label) if has_phases else set()
        for name, case in own.items():
            if case.phase is None or _phase_is_among(case, images):
                drawn[name].append(label)
    return dict(drawn)


def most_trusted(labels: Sequence[DicomLabel]) -> list[Path]:
    """Return the labels that are approved, or else those that a person has worked on, or else all."""
    approved = [label for label in labels if label.is_approved]
    return [label.path for label in approved or [label for label in labels if not label.is_automatic] or labels]


def without_other_series(cases: Sequence[Case], outlined: Collection[str]) -> list[Case]:
    """Pass over a series or phase without outlines if another of its study has them."""
    firsts = {case.name: first for case in cases if outlined for first in _slices_of(case)[:1]}
    study_of = {name: (first.patient, first.study) for name, first in firsts.items() if first.study}
    studies = {study for name, study in study_of.items() if name in outlined}
    others = {name for name, study in study_of.items() if study in studies and name not in outlined}
    if others:
        logger.info(
            "These are passed over, since another series or phase has the outlines: %s.", ", ".join(sorted(others))
        )
    return [case for case in cases if case.name not in others]


def with_own_labels(cases: Sequence[Case], root: Path) -> list[Case]:
    """Return the series of an export, each with the Segmentation or RT Structure Set that lies somewhere among them."""
    # Our own results may have been sent to the archive, and are nobody's truth.
    drawn = {name: [one for one in own if not one.is_ours] for name, own in labels_drawn_on(cases, root).items()}
    labelled = []
    for case in without_other_series(cases, {name for name, own in drawn.items() if own}):
        paths = most_trusted(drawn.get(case.name, ()))
        if not paths:
            raise InputError(
                f"{root}: holds no Segmentation or RT Structure Set that refers to {case.source}. Export one, or "
                "move that study away."
            )
        if len(paths) > 1:
            raise InputError(
                f"{paths[0]} and {paths[1]}: either could be the label of {case.name}. Move one away, or name each "
                "case's label in a CSV list."
            )
        labelled.append(replace(case, labels=(paths[0],)))
    return labelled


def _slices_of(case: Case) -> list[Slice]:
    """Return the slices of its first image, if that is a series whose files say whose they are."""
    path = case.images[0]
    with suppress(InputError, OSError):  # It is named when its case is loaded.
        return [plane for plane in series_at(path) if plane.series] if has_dicom_name(path) else []
    return []


def _fitting(descriptions: Mapping[str, str], wanted: str) -> list[str]:
    """Return the keys of the texts that are ``wanted``, or else that hold it. So "T1" can be told from "T1 post"."""
    equal = [key for key, text in descriptions.items() if wanted.casefold() == text.casefold()]
    return equal or [key for key, text in descriptions.items() if wanted.casefold() in text.casefold()]


def _of_a_shared_folder(case: Case, description: str) -> Case:
    """Return the case with the described series as its image, if its folder holds all of a study's series."""
    if not (len(case.images) == 1 and case.images[0].is_dir()):
        return case
    with suppress(OSError):
        series = listing_at(case.images[0]).series
        files = _fitting({str(members[0].path): members[0].description for members in series}, description)
        if len(series) > 1 and len(files) == 1:
            return replace(case, images=(Path(files[0]),))
    return case


def _phase_is_among(case: Case, images: Collection[tuple[str, int | None]]) -> bool:
    return any((plane.instance, plane.frame) in images for plane in stack_at(case.images[0]).phases[case.phase or 0])
