"""A pipeline's own postprocessing, made to start from the likeliest class in place of the logits of every class."""

import copy
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from monai.data import MetaTensor
from monai.transforms import (
    Activations,
    Activationsd,
    AsDiscrete,
    AsDiscreted,
    Compose,
    EnsureType,
    EnsureTyped,
    Invertd,
    Lambda,
    Lambdad,
    MapTransform,
    SaveImaged,
    ToDevice,
    ToDeviced,
)

from monai_uq.prediction.axis_resampling import AxisByAxis
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.own_postprocessing import OwnPostprocessing, setting_for_pred, takes_argmax
from monai_uq.prediction.top_class_maps import TopClassMaps
from monai_uq.prediction.way_back import steps_of
from monai_uq.upstream.untyped import Item

_KEEP_VALUES = (EnsureType, EnsureTyped, ToDevice, ToDeviced, SaveImaged)


@dataclass(frozen=True)
class LabelSteps:
    """The steps of a postprocessing that give its label from the likeliest class alone.

    Neither a softmax nor an inversion by nearest neighbour changes which class is the likeliest.

    Attributes:
        steps: they take a label under "pred". None if the postprocessing makes none.
        interpolates: whether the probabilities are put back on the input's grid ahead of the argmax.
        obstacle: why the postprocessing needs every class. Empty if it does not.
    """

    steps: Sequence[Callable] | None = None
    interpolates: bool = False
    obstacle: str = ""

    @classmethod
    def of(cls, steps: Sequence[Callable]) -> "LabelSteps":
        kept, is_activated, interpolates = [], False, False
        for position, step in enumerate(steps):
            is_of_pred_alone = getattr(step, "keys", ("pred",)) == ("pred",)
            if isinstance(step, MapTransform) and "pred" not in step.keys:
                kept.append(step)
            elif _is_argmax(step):
                return cls([*kept, _without_argmax(step), *steps[position + 1 :]], interpolates)
            elif is_of_pred_alone and _is_softmax(step):
                is_activated = True
            elif is_of_pred_alone and isinstance(step, Invertd):
                if step.nearest_interp[0]:
                    kept.append(step)
                elif is_activated:
                    interpolates = True
                else:
                    # Between two voxels, a class that is among the likeliest of neither may have the largest logit.
                    return cls(
                        obstacle="the postprocessing interpolates the logits, with no softmax before its Invertd"
                    )
            elif not isinstance(step, _KEEP_VALUES):
                return cls(obstacle=f"the postprocessing's {type(step).__name__} comes before its argmax")
        return cls()

    def label(self, item: Item, sampled: TopClassMaps, image_key: Hashable) -> FinalLabel | None:
        """Return the label that the steps make for a preprocessed item, or None if they make none."""
        if self.steps is None:
            return None
        assert sampled.way_back
        top, like = sampled.top, item[image_key]
        if self.interpolates:
            top, like = sampled.on_input_grid, sampled.way_back.coverage
        classes = MetaTensor(top.classes[:, 0].float().view(1, *like.shape[1:])).copy_meta_from(like)
        postprocessing = OwnPostprocessing(Compose(self.steps), image_key, saves=False)
        # The grid with which Invertd undoes a Spacing takes 56 bytes a voxel, which is more than all else.
        inverted = [part for step in self.steps if isinstance(step, Invertd) for part in steps_of(step.transform)]
        with AxisByAxis() if all(map(_runs_only_monai, [*self.steps, *inverted])) else nullcontext():
            _, values = postprocessing({**item, "pred": classes})
        return None if values is None else FinalLabel(values, sampled, postprocessing.inverts or self.interpolates)


def _runs_only_monai(step: Callable) -> bool:
    """Return whether a step is MONAI's, and holds no other steps or functions that may be the user's."""
    return type(step).__module__.startswith("monai.") and not isinstance(step, Compose | Lambda | Lambdad)


def _is_softmax(step: Callable) -> bool:
    return (
        isinstance(step, Activations | Activationsd)
        and not (setting_for_pred(step, "sigmoid") or setting_for_pred(step, "other"))
        and bool(setting_for_pred(step, "softmax"))
    )


def _is_argmax(step: Callable) -> bool:
    return (
        takes_argmax(step)
        and setting_for_pred(step, "to_onehot") is None
        and setting_for_pred(step, "threshold") is None
    )


def _without_argmax(step: Callable) -> Callable:
    if not isinstance(step, AsDiscreted):
        return AsDiscrete()
    changed = copy.copy(step)
    changed.argmax = tuple(argmax and key != "pred" for key, argmax in zip(step.keys, changed.argmax, strict=True))
    return changed
