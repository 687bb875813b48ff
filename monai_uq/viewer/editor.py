"""Carrying out the reader's edits of a case, each of which is saved before it is answered."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path, naming_write_errors
from monai_uq.base.regions import Mask, box_around
from monai_uq.runs.corrections import save_correction
from monai_uq.runs.marks import ACCEPTED, REJECTED
from monai_uq.viewer import tools
from monai_uq.viewer.boxes import Voxel, holds, inside_of
from monai_uq.viewer.case import OpenCase
from monai_uq.viewer.clicking import flips_of_click
from monai_uq.viewer.history import Click, History, Step, store_clicks
from monai_uq.viewer.label import Flips, Label

# In units of the grid's finest side.
MAX_RADIUS = 64


@dataclass(frozen=True)
class Edit:
    """What the page asks for.

    Attributes:
        version: of the case, as the page shows it.
        structure: the name of the chosen one. Without it, a tool works on the structure at or nearest to the pointer.
        voxels: the one that was clicked, or those of a stroke.
        axis, radius, is_ball: of a stroke, as :func:`tools.stroke_of` takes them, in units of the grid's finest side.
        number: of the plausible outline to take, from 1, or 0 for the second opinion's.
    """

    case: str
    version: str
    tool: Literal["inside", "outside", "brush", "eraser", "remove", "relabel", "take", "revert", "undo", "redo"]
    structure: str = ""
    voxels: list[Voxel] = field(default_factory=list)
    axis: Literal[0, 1, 2] = 2
    radius: float = 0.0
    is_ball: bool = False
    number: int = 0


class Editor:
    """Edits a case, whose lock the caller holds. Each method returns the step that it has made or taken back."""

    def __init__(self, case: OpenCase, history: History) -> None:
        if not case.has_outline:
            raise InputError(f"{case.name}: has no outline that can be read, and so none to correct.")
        self.case, self.history, self.label = case, history, case.label
        self.spacing = case.grid.spacing / case.grid.spacing.min()

    def carry_out(self, edit: Edit) -> Step:
        structures = self.case.structures_in(edit.structure)
        match edit.tool:
            case "undo":
                return self._replay(self.history.done, self.history.undone, is_undoing=True)
            case "redo":
                return self._replay(self.history.undone, self.history.done, is_undoing=False)
            case "revert":
                return self._take("return to the model's outline", edit, self._masks_of_model())
            case "take":
                name = f"plausible outline {edit.number}" if edit.number else "the second opinion"
                return self._take(f"change to {name}", edit, self.case.overlays.to_take(edit.number))
            case "eraser":
                return self._do("eraser stroke", tools.erase(self.label, structures, self._stroke(edit)))
        voxel = self._voxels(edit)[0]
        if edit.tool == "relabel":
            return self._relabel(structures, voxel)
        structure = self._nearest(structures, voxel)
        if edit.tool == "brush":
            return self._do("brush stroke", tools.paint(self.label, structure, self._stroke(edit), voxel))
        if edit.tool == "remove":
            return self._do("removal of a piece", tools.remove_pieces(self.label, structure, self._seed(voxel)))
        return self._click(Click(structure, voxel, edit.tool == "inside"))

    def mark_lesion(self, number: int, mark: str) -> Step:
        """Mark a lesion. A rejected one leaves the outline and an accepted one enters it, until the mark is lifted."""
        if number not in self.case.lesions:
            raise InputError(f"{self.case.name}: has no lesion {number}.")
        lesion, earlier = self.case.lesions[number], self._lesion_marks().get(number, "")
        present, by_model = (
            inside_of(label.masks_of(lesion.value), lesion.box) for label in (self.label, self.case.model_label)
        )
        is_there = is_wanted = bool((present & lesion.inside).any())
        if mark in (ACCEPTED, REJECTED):
            is_wanted = mark == ACCEPTED
        elif earlier in (ACCEPTED, REJECTED):
            is_wanted = bool((by_model & lesion.inside).any())
        flips: Flips = []
        if is_wanted and not is_there:
            flips = self.label.flips_to(lesion.value, lesion.box, present | lesion.inside)
        elif is_there and not is_wanted:
            others = [mask for mask in self.case.lesions.values() if mask is not lesion and mask.value == lesion.value]
            flips = tools.remove_pieces(self.label, lesion.value, lesion, spared=others)
        return self._do(f"mark on lesion {number}", flips, lesion_marks={number: (earlier, mark)})

    def _click(self, click: Click) -> Step:
        clicks = [one for one in self.history.clicks if (one.structure, one.voxel) != (click.structure, click.voxel)]
        flips = flips_of_click(self.case, click, clicks, self.history.done)
        return self._do("click", flips, [*clicks, click], click.structure)

    def _relabel(self, chosen: list[int], voxel: Voxel) -> Step:
        others = [mask.value for mask in self.label.masks if mask.value not in chosen and holds([mask], voxel)]
        if len(chosen) != 1 or not others:
            raise InputError("Choose one structure in the list, and click the piece of another that should be its.")
        flips = tools.relabel_piece(self.label, self._nearest(others, voxel), chosen[0], self._seed(voxel))
        return self._do("relabelling of a piece", flips)

    def _take(self, name: str, edit: Edit, masks: list[Mask]) -> Step:
        """Replace the chosen structure or the whole case. What was said of its clicks and lesions no longer holds."""
        structures = self.case.structures_in(edit.structure)
        flips = tools.take(self.label, structures if edit.structure else None, masks)
        clicks = [click for click in self.history.clicks if click.structure not in structures]
        lifted = {
            number: (mark, "")
            for number, mark in self._lesion_marks().items()
            if mark in (ACCEPTED, REJECTED) and self.case.lesions[number].value in structures
        }
        if flips and self.case.outline_file.is_corrected:
            self._keep_copy()
        step = self._do(name, flips, clicks, lesion_marks=lifted)
        return replace(step, num_new_pieces=tools.count_new_pieces(self.case.label, flips))

    def _keep_copy(self) -> None:
        """Copy the corrected label, since one key is about to replace it and undo ends with the viewer."""
        outline = self.case.outline_file
        copy = self.case.run.file_of(self.case.name, f"{outline.path.name}.replaced_{outline.checksum}")
        with naming_write_errors(copy), atomic_path(copy) as partial:
            shutil.copyfile(outline.path, partial)

    def _masks_of_model(self) -> list[Mask]:
        model = self.case.model_file
        if not model.path.is_file() or model.is_corrected:
            raise InputError(
                f"{model.path}: has been removed or overwritten, so the model's outline is gone. Predict the case "
                "again to get it back. Your correction is kept."
            )
        return model.read(self.case.grid)

    def _do(
        self,
        name: str,
        flips: Flips,
        clicks: Sequence[Click] | None = None,
        clicked: int | None = None,
        lesion_marks: Mapping[int, tuple[str, str]] | None = None,
    ) -> Step:
        label = self.label.flipped(flips)
        # The reader's later work overrules a click.
        clicks = self.history.clicks if clicks is None else clicks
        obeyed = [click for click in clicks if label.obeys(click.structure, click.voxel, click.is_inside)]
        step = Step(name, flips, (self.history.clicks, obeyed), clicked, lesion_marks or {})
        if flips or lesion_marks or obeyed != self.history.clicks:
            self._save(label, step, is_undoing=False)
            self.history.done.append(step)
            self.history.undone.clear()
        return step

    def _replay(self, source: list[Step], target: list[Step], is_undoing: bool) -> Step:
        if not source:
            return Step("", [], (self.history.clicks, self.history.clicks))
        self._save(self.label.flipped(source[-1].flips), source[-1], is_undoing)
        target.append(source.pop())
        return target[-1]

    def _save(self, label: Label, step: Step, is_undoing: bool) -> None:
        """Write the label, and then the step's clicks and marks. If the label cannot be written, nothing changes."""
        case, history, side = self.case, self.history, 0 if is_undoing else 1
        checksum = case.outline_file.checksum
        if step.flips:
            checksum = save_correction(case.run, case.name, label.masks, based_on=checksum)
            case.follow_file()
        for number, marks in step.lesion_marks.items():
            case.run.mark_book.change_lesion(case.name, number, marks[side])
        store_clicks(case.run.output_dir, case.name, checksum, step.clicks[side])
        # Until here the checksums differ, so a failure above discards the history and cannot leave a wrong one.
        history.checksum, history.clicks = checksum, step.clicks[side]

    def _lesion_marks(self) -> dict[int, str]:
        marks = self.case.run.mark_book.read(only=self.case.name).of_lesions.get(self.case.name, {})
        return {number: mark.in_force for number, mark in marks.items() if number in self.case.lesions}

    def _nearest(self, structures: list[int], voxel: Voxel) -> int:
        structure = structures[0] if len(structures) == 1 else self.label.nearest(structures, voxel, self.spacing)
        if structure is None:
            raise InputError("Nothing is outlined yet, so choose the structure that you mean in the list.")
        return structure

    def _voxels(self, edit: Edit) -> list[Voxel]:
        shape = self.label.shape
        is_on_grid = (index in range(size) for voxel in edit.voxels for index, size in zip(voxel, shape, strict=True))
        if not edit.voxels or not all(is_on_grid):
            raise InputError(f"{self.case.name}: this tool needs voxels that lie within the scan's {shape}.")
        return edit.voxels

    def _seed(self, voxel: Voxel) -> Mask:
        return Mask(0, box_around([voxel], 0, self.label.shape), np.ones((1, 1, 1), dtype=bool))

    def _stroke(self, edit: Edit) -> Mask:
        voxels = self._voxels(edit)
        if not 0 <= edit.radius <= MAX_RADIUS or len({voxel[edit.axis] for voxel in voxels}) > 1:
            raise InputError(f"A stroke lies in one slice, and has a radius from 0 to {MAX_RADIUS} voxels.")
        return tools.stroke_of(voxels, edit.radius, edit.axis, edit.is_ball, self.spacing, self.label.shape)
