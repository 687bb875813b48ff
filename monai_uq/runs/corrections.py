"""Saving the reader's corrected label beside the model's, and keeping it through a new prediction."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path, naming_write_errors
from monai_uq.runs.correction_files import CorrectionFiles, checksum_of, correction_lock, ending_of
from monai_uq.runs.label_files import write_nifti_label, write_png_label
from monai_uq.runs.masks import Mask, changed_values, tight
from monai_uq.runs.reader import Run

logger = logging.getLogger(__name__)


class OutlineChangedError(InputError):
    """A case's outline is no longer the one that a correction was made to."""


def save_correction(run: Run, case: str, masks: Sequence[Mask], based_on: str) -> str:
    """Save all ``masks`` of a case as ``CASE_corrected.nii.gz``, and return the checksum that its outline then has.

    Masks that equal the model's remove the correction.

    Args:
        masks: at most one for each label value, on the grid of the model's label. Their arrays must not be changed.
        based_on: the checksum of the outline that was corrected. If that is no longer the case's, nothing is saved.
    """
    masks = sorted((mask for mask in map(tight, masks) if mask.inside.size), key=lambda mask: mask.value)
    nifti, png = (run.path_of(case, f"corrected{ending}") for ending in (".nii.gz", ".png"))
    with naming_write_errors(nifti), correction_lock(run):
        present, model = run.outline_of(case), run.model_outline_of(case)
        if present.checksum != based_on:
            raise OutlineChangedError(
                f"{case}: its outline has been changed in another tab or program, so this step was not saved. Look at "
                "the case again."
            )
        files = CorrectionFiles(run, case)
        files.require_readable_record()
        _set_aside_those_of_another_scan(files)
        is_picture = run.path_of(case, "seg.png").is_file()
        for path in [nifti, *[png] * is_picture]:
            # The masks were made from the present outline, so only another file's content could be lost.
            if path.is_file() and path not in (present.path, files.as_picture(present.path)):
                _set_aside(path, "older")
        if changed_values(masks, model.read()):
            write_nifti_label(masks, model, nifti, atomic_path)
            if is_picture:
                write_png_label(masks, model, png, atomic_path)
            files.write_record(nifti)
        else:
            for path in [nifti, *[png] * is_picture]:
                path.unlink(missing_ok=True)
            files.write_record(None)
        saved = run.outline_of(case)
    saved.remember(masks)
    return saved.checksum


def secure_corrections(output_dir: Path, cases: Iterable[str]) -> None:
    """Before these cases are predicted again, record of which scan their corrected labels are.

    A label that was corrected in one of the run's own files, which will be replaced, is copied to ``CASE_corrected``.
    """
    run, count = _with_readable_tables(output_dir), 0
    for case in cases:
        if not CorrectionFiles(run, case).files:
            continue
        with naming_write_errors(output_dir / case), correction_lock(run):
            files = CorrectionFiles(run, case)
            files.require_readable_record()
            _set_aside_those_of_another_scan(files)
            label = files.label
            if label and label.absolute() in files.receipt.checksums:
                changed, label = label, files.folder / f"{files.stem}_corrected{ending_of(label)}"
                if label.exists():
                    _set_aside(label, "older")
                with atomic_path(label) as partial:
                    shutil.copyfile(changed, partial)
                logger.info("%s: has been corrected, and is kept as %s.", changed, label.name)
            files.write_record(label)
            count += bool(label)
    if count:
        logger.info(
            "%d corrected label(s) are kept. The run's tables give the model's own sizes, and review, study and export "
            "give the corrected ones.",
            count,
        )


def set_aside_foreign_corrections(output_dir: Path, cases: Iterable[str]) -> None:
    """After these cases were predicted, rename the corrected labels of those whose scan has become another."""
    run = _with_readable_tables(output_dir)
    for case in cases:
        if (output_dir / case / f"{case}_corrected.json").exists():
            with naming_write_errors(output_dir / case), correction_lock(run):
                _set_aside_those_of_another_scan(CorrectionFiles(run, case))


def _with_readable_tables(output_dir: Path) -> Run:
    """Return the run, as one without cases if its tables are missing or damaged. Its receipts then tell the scans."""
    run = Run(output_dir)
    try:
        run.cells("cases")
    except InputError:
        run.case_rows = {}
    return run


def _set_aside_those_of_another_scan(files: CorrectionFiles) -> None:
    label = files.label
    for path in files.of_another_scan:
        logger.warning(
            "%s: was drawn before the scan of this case changed. It does not count, and is now %s. If it still fits "
            "the scan, give it its name back.",
            path,
            _set_aside(path, "other_scan").name,
        )
    if files.of_another_scan:
        files.write_record(label)


def _set_aside(path: Path, cause: str) -> Path:
    return path.replace(path.with_name(f"{path.name}.{cause}_{checksum_of(path)[:8]}"))
