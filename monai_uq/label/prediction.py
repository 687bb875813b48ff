"""Running a served bundle's inference on one image."""

import math
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor, decollate_batch, list_data_collate
from monai.transforms import apply_transform

from monai_uq.base.errors import InputError
from monai_uq.io.images import is_image_file, onto_grid, read_image
from monai_uq.label.served import ServedBundle
from monai_uq.models.bundle_configs import BundleConfigs, find_components
from monai_uq.training.weights import load_weights
from monai_uq.uncertainty.result import first_counted_class

MAPS = ("prob", "aleatoric", "epistemic")


class Prediction:
    """What the bundle makes of one image. Its files last as long as this object.

    Args:
        weights: in place of the served ones.

    Attributes:
        version: of the served model when the prediction began.
        scores: the case's columns of ``cases.csv``, with None for a number that is not finite.
        maps: the file of each float map, by name. Surface bundles have none.
        surface: a surface bundle's ``PlacedSurface``, or None.
        sums_rival_classes: whether the variance maps count every class of a softmax.
    """

    def __init__(self, bundle: ServedBundle, image: str, weights: Path | None = None) -> None:
        self.bundle, self.image, self.version = bundle, image, bundle.version()
        self._folder = Path(tempfile.mkdtemp(prefix="monai_uq_"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        # Built anew for each image, which costs little beside the samples and never leaves old weights in use.
        parser = bundle.parser("inference")
        parser["output_dir"] = str(self._folder / "maps")
        with bundle.importable():
            parts = (self._our_parts if bundle.is_ours else self._foreign_parts)(parser, weights or bundle.weights)
            item, num_channels = self._run(parser.get("uq_postprocessing::orig_key", "image"), *parts)
        softmax = getattr(parts[1], "activation", None) == "softmax"
        reduction: Any = parser.get("reduction", "summary") if bundle.is_ours else "summary"
        self.sums_rival_classes = softmax and not first_counted_class(num_channels, "softmax", reduction)
        self.scores = plain_scores(item.get("row", {}))
        self.surface = item.get("surface")
        self.maps = {name: path for name in MAPS for path in self._folder.glob(f"maps/**/*_{name}.nii.gz")}

    def label(self) -> MetaTensor:
        """The label values (1, X, Y, Z), on the image's grid."""
        # Someone else's bundle is served the file that it saves, whatever its postprocessing did on the way.
        saved = filter(is_image_file, self._folder.glob("label/**/*"))
        files = [*saved, *self._folder.glob("maps/**/*_seg.nii.gz")]
        if not files:
            raise InputError(f"{self.bundle.root}: its postprocessing saves no label as NIfTI, NRRD or MetaImage.")
        label, image = read_image(files[0]), read_image(self.image)
        values, known = onto_grid(label, image, "nearest"), torch.tensor(list(self.bundle.labels))
        if len(values) == len(known):
            values = known[values.argmax(dim=0, keepdim=True)]
        if len(values) != 1 or not torch.isin(values, known).all():
            raise InputError(
                f"{self.bundle.root}: its label has {len(values)} channel(s) with values such as "
                f"{values.unique()[:6].tolist()}, but a viewer needs one channel of {known.tolist()}. Merge the "
                "channels in the postprocessing, and name each value under labels in app.json."
            )
        return MetaTensor(values.long(), meta=dict(image.meta))

    def _our_parts(self, parser: ConfigParser, weights: Path) -> list[Any]:
        parser["checkpoint"] = str(weights)
        if (labels := parser.get_parsed_content("spec").labels) != self.bundle.labels:
            raise InputError(
                f"{weights}: has the labels {dict(labels)}, but the app has {self.bundle.labels}. "
                "Write another app for these weights, with --checkpoint."
            )
        return [parser.get_parsed_content(name) for name in ("preprocessing", "inferer", "network", "postprocessing")]

    def _foreign_parts(self, parser: ConfigParser, weights: Path) -> list[Any]:
        evaluator = BundleConfigs(self.bundle.root).evaluator_id
        parser.resolve_macro_and_relative_ids()
        savers = [name for name, it in find_components(parser.get()) if str(it["_target_"]).endswith("SaveImaged")]
        for name in savers:
            keys = str(parser[name].get("keys"))
            saves_label = "pred" in keys and parser[name].get("output_postfix") not in MAPS
            parser[f"{name}::output_dir"] = str(self._folder / ("label" if saves_label else "other"))
            parser[f"{name}::data_root_dir"] = ""
        parser["uq_output_dir"] = parser["output_dir"]
        names = ("uq_postprocessing::preprocessing", "uq_inferer", f"{evaluator}::network", "uq_postprocessing")
        parts = [parser.get_parsed_content(name) for name in names]
        if "uq_network" not in parser:
            load_weights(parts[2], weights)
        return parts

    @torch.no_grad()
    def _run(
        self, image_key: str, preprocessing: Any, inferer: Any, network: Any, postprocessing: Any
    ) -> tuple[dict[str, Any], int]:
        """The item after the postprocessing, and the number of channels that went into it."""
        members = network if isinstance(network, list | tuple) else [network]
        device = next(members[0].parameters()).device
        for member in members:
            member.eval()
        item: Any = apply_transform(preprocessing, {"case": "case", image_key: self.image})
        batch = inferer(list_data_collate([item[image_key]]).to(device), network)
        pred = decollate_batch(batch, detach=True)[0]
        item = apply_transform(postprocessing, item | {"pred": pred})
        return item, len(pred)


def plain_scores(row: dict[str, Any]) -> dict[str, Any]:
    """A row that JSON can hold. MONAI Label answers a NaN with an error."""
    return {key: None if isinstance(it, float) and not math.isfinite(it) else it for key, it in row.items()}
