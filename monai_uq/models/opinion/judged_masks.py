"""Saved hard masks with a second opinion, as one model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Voxels
from monai_uq.base.settings import MODEL
from monai_uq.cases.case import Case
from monai_uq.io.structure_names import describe_values, match_values, name_key, values_by_name
from monai_uq.models.model import Scan
from monai_uq.models.opinion.second_opinion import SecondOpinion
from monai_uq.models.saved import SavedPredictions
from monai_uq.models.saved_forms import Form, Structures
from monai_uq.prediction.from_opinion import DISAGREEMENT, OPINION, OpinionPrediction
from monai_uq.prediction.prediction import Prediction

logger = logging.getLogger(__name__)


class JudgedMasks(SavedPredictions):
    """One member's masks, which stay as they are, and the doubt that a second opinion casts on them.

    Args:
        saved: the model of the masks alone. Probabilities count with their likeliest class.
        has_all_structures: whether the user has named the structures. Otherwise any that only the second opinion
            knows is one that the masks have missed.

    Attributes:
        learnt_as: by each label value of the masks, the value under which the second opinion knows that structure.
    """

    def __init__(self, saved: SavedPredictions, opinion: SecondOpinion, has_all_structures: bool = True) -> None:
        require_one_member(saved)
        structures = saved.structures
        if saved.forms == [Form.LABELS] and not has_all_structures and not structures.regions:
            structures = _with_missed(structures, opinion)
        key = saved.calibration_key()
        key = key | {MODEL: f"{key[MODEL]}, and the second opinion {opinion.checksum[:12]}"}
        super().__init__(saved.forms, structures, key, saved.root)
        self.opinion, self.options, self.seed, self.device = opinion, saved.options, saved.seed, opinion.device
        self.has_probabilities, self.shows_doubt, self.maps = False, True, (DISAGREEMENT, OPINION)
        self.description = "saved masks, each with a second opinion from a network that has not seen its patient"
        match = values_by_name if structures.values_are_arbitrary else match_values
        self.learnt_as = {
            value: own[0] for value, own in match(structures.names, opinion.names).items() if own[0] in opinion.names
        }
        unknown = {value: name for value, name in structures.names.items() if value not in self.learnt_as}
        if not self.learnt_as:
            raise InputError(
                f"{opinion.folder}: has learnt {describe_values(opinion.names)}, but the masks hold "
                f"{describe_values(unknown)}. Name them alike with --labels, or audit these masks."
            )
        if unknown:
            logger.warning("The second opinion has not learnt %s, and never agrees with it.", describe_values(unknown))

    def load(self, case: Case) -> Scan:
        channels = case.read_image()
        return Scan(case, MetaTensor(channels.as_tensor()[:1], meta=channels.meta), {"channels": channels})

    def _from_masks(self, scan: Scan, members: Sequence[Voxels]) -> Prediction:
        channels, structures = scan.item["channels"], self.structures
        found = self.opinion.fold_for(scan.case, channels).probabilities(channels, self.device)
        opinions = {value: found[learnt] for value, learnt in self.learnt_as.items()}
        names, key = structures.names, self.calibration_key()
        return OpinionPrediction(
            scan.image, members[0], opinions, names, structures.are_exclusive, key, structures.regions
        )


def require_one_member(saved: SavedPredictions) -> None:
    if len(saved.forms) > 1:
        raise InputError(
            f"{saved.root}: holds {len(saved.forms)} members, but a second opinion judges one mask a scan. Give the "
            "folder of one of them."
        )


def _with_missed(structures: Structures, opinion: SecondOpinion) -> Structures:
    """Add the second opinion's structures whose values and names no mask holds, and take its names for unnamed ones."""
    names, held = dict(structures.names), set(map(name_key, structures.names.values())) - {""}
    for value, name in opinion.names.items():
        if name_key(name) not in held and not name_key(names.get(value, "")):
            names[value] = name
    return replace(structures, names=dict(sorted(names.items())))
