"""The reviewed cases of a run as a data set for training, with their labels in any other format."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import mkdtemp

from monai_uq.base.errors import InputError
from monai_uq.base.files import naming_write_errors, store_json
from monai_uq.base.regions import Region, joined
from monai_uq.cases.descriptions import DESCRIPTION
from monai_uq.cases.lots import draw_patients
from monai_uq.cases.names import patient_in
from monai_uq.io.export_record import EXPORT_KEY, ExportRecord
from monai_uq.io.receipts import RECEIPTS_FOLDER
from monai_uq.io.tables import csv_text
from monai_uq.runs.correction_files import CorrectionFiles
from monai_uq.runs.draw import CORRECTED, Draw, has_doubt, listed, review_of
from monai_uq.runs.edits import reviewed_rows
from monai_uq.runs.marks import Marks
from monai_uq.runs.outline import OutlineFile
from monai_uq.runs.reader import Run
from monai_uq.workflow.drawn_cases import case_of
from monai_uq.workflow.exports import ReviewedLabel, exports_of
from monai_uq.workflow.training_set import TrainingSet

logger = logging.getLogger(__name__)

_NUM_FOLDS = 5


def export_reviewed(
    run: str | Path,
    output_dir: str | Path,
    formats: str | Sequence[str] = "nifti",
    *,
    channels: Sequence[str] = (),
    images: str | Path | None = None,
) -> list[str]:
    """Write a run's reviewed cases as a training set in nnU-Net's layout.

    They are the corrected and the accepted ones.

    A case with a rejected or flagged outline is left out. The names of the exported cases are returned.

    Args:
        run: the ``output_dir`` of a run that was reviewed.
        output_dir: a new or empty folder. nnU-Net needs one such as ``nnUNet_raw/Dataset501_Liver``.
        formats: "slicer" and "dicom" also write each label in that format, in a folder of that name.
        channels: the names of the scans' sequences. By default the model's. nnU-Net normalises a "CT" in its own way.
        images: a folder to which the scans have moved.
    """
    reviewed, folder, exports = Run(run), Path(output_dir).expanduser(), exports_of(formats)
    marks = reviewed.marks
    states = _reviewed_cases(marks)
    moved_to = None if images is None else Path(images).expanduser()
    cases = [case_of(reviewed, name, moved_to) for name in states]
    for export in exports.values():
        export.check(cases)
    with _new_folder(folder) as partial:
        training_set = TrainingSet(reviewed, partial, channels)
        for case in cases:
            outline = reviewed.outline_of(case.name)
            training_set.add(case, outline)
            label = ReviewedLabel(case, _structures(outline) if exports else [], outline.grid, states[case.name])
            for name, export in exports.items():
                export.write_reviewed(label, partial / name)
        patients = {case.name: case.patient or patient_in(case.name) for case in cases}
        record = ExportRecord(
            reviews=states,
            drawn_at_random=[case for case in Draw.of(reviewed).sample(marks).cases if case in states],
            patients={case.name: case.patient for case in cases if case.patient},
        )
        store_json(training_set.description() | {EXPORT_KEY: asdict(record)}, partial / DESCRIPTION)
        sizes = [row for row in reviewed_rows(reviewed, "structures") if row["case"] in states]
        (partial / "sizes.csv").write_bytes(csv_text(sizes, ["case"]).encode(errors="replace"))
        _write_splits(patients, partial, folder)
    num_corrected = list(states.values()).count(CORRECTED)
    logger.info(
        "%d corrected and %d accepted case(s) are in %s. Their labels began as the model's outline, so they suit "
        "training, and flatter that model in a test.",
        *(num_corrected, len(states) - num_corrected, folder),
    )
    return list(states)


def _reviewed_cases(marks: Marks) -> dict[str, str]:
    """Return "corrected" or "confirmed" for each case that the reader has finished."""
    run = marks.run
    if run.record.get("status") == "unfinished":
        raise InputError(f"{run.output_dir}: its run has not finished. Wait for it, or start it again.")
    if marks.unplaced:
        raise InputError(marks.notice)
    states = {case: state for case in run.case_rows if (state := review_of(case, marks))}
    for case in run.case_rows:
        if notice := CorrectionFiles(run, case).notice:
            logger.warning("%s: %s", case, notice)
    if doubted := [case for case in marks.of_cases if has_doubt(case, marks)]:
        logger.warning("These rejected or flagged cases are left out until you accept them: %s.", listed(doubted))
    marked = [case for case, own in marks.of_cases.items() if any(mark.mark for mark in own.values())]
    if unfinished := [case for case in marked if case not in states and case not in doubted]:
        logger.warning(
            "These cases are left out, as only a part or an earlier outline is accepted: %s.", listed(unfinished)
        )
    if not states:
        raise InputError(f"{run.output_dir}: has no corrected or accepted case. Review it with monai-uq review.")
    return states


def _structures(outline: OutlineFile) -> list[Region]:
    """Return each structure of a label, also those that are empty, so that a reader can draw them."""
    masks, structures = outline.read(), []
    for value, name in outline.run.names.items():
        voxels = joined(mask.voxels(outline.grid.shape) for mask in outline.masks_in(str(value), masks))
        structures.append(Region("structure", name, (value,), voxels))
    return structures


def _write_splits(patients: dict[str, str], partial: Path, folder: Path) -> None:
    """Write nnU-Net's five folds by patient, if any has several cases. It would put those on both sides of a split."""
    order = draw_patients(patients.values(), len(patients))
    if len(order) == len(patients) or len(order) < _NUM_FOLDS:
        return
    fold_of = {case: order.index(patient) % _NUM_FOLDS for case, patient in patients.items()}
    splits = [
        {
            "train": [case for case, own in fold_of.items() if own != fold],
            "val": [case for case, own in fold_of.items() if own == fold],
        }
        for fold in range(_NUM_FOLDS)
    ]
    store_json(splits, partial / "splits_final.json")
    logger.info(
        "Some patients have several cases. For nnU-Net, copy %s into its preprocessed folder.",
        folder / "splits_final.json",
    )


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder whose content appears in ``folder`` once the block has succeeded."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder}: is not an empty folder, and a case that is in it may have been rejected since. Remove it, or "
            "choose another output_dir."
        )
    with naming_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        partial = Path(mkdtemp(prefix=".partial", dir=folder))
        try:
            yield partial
            for receipts in list(partial.glob(f"*/{RECEIPTS_FOLDER}")):
                shutil.rmtree(receipts)
            # The description comes last, since it makes the folder a data set.
            for path in sorted(partial.iterdir(), key=lambda path: path.name == DESCRIPTION):
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(partial)
