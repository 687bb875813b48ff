"""Choosing the sources of samples for a bundle, and writing the overlay that uses them."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.inferers.dropout import find_places_for_dropout
from monai_uq.inferers.mc_dropout import MCDropoutInferer
from monai_uq.io.writer import new_file
from monai_uq.models.bundle_configs import BundleConfigs
from monai_uq.models.foreign_bundle import bundle_flips, inspect_bundle, structure_names
from monai_uq.models.inspection import Inspection
from monai_uq.models.keywords import ModelOptions
from monai_uq.models.samplers import Sampler, choose_sampler
from monai_uq.prediction.prediction import MAX_SAVED_CLASSES
from monai_uq.training.ensembles import find_checkpoints, load_ensemble
from monai_uq.uncertainty.activation import Activation


def write_overlay(
    bundle: Path,
    output: Path | None = None,
    source: Sequence[str] | None = None,
    checkpoints: Sequence[Path] | None = None,
    add_dropout: float | None = None,
    flip_axes: Sequence[int] | None = None,
    activation: Activation | None = None,
    output_key: int | str | None = None,
) -> None:
    """Print what ``bundle`` allows, write its overlay, and print the command that runs both."""
    configs = BundleConfigs(bundle)
    output = (output or Path(f"{configs.root.name}_uq.json")).resolve()
    if output.exists() or output.suffix != ".json":
        raise InputError(f"{output}: exists already, or is no .json file. Remove it, or choose another --output.")
    found = inspect_bundle(configs, activation, output_key)
    files = [str(path.resolve()) for path in find_checkpoints(checkpoints)] if checkpoints else []
    if files:
        load_ensemble(found.network, files)
    flips = bundle_flips(configs, found, flip_axes)
    _print_findings(configs, found, flips.reason, files)

    asked = ModelOptions(source=source, add_dropout=add_dropout, flip_axes=flip_axes)
    sampler = choose_sampler(found, flips, max(len(files), 1), asked)
    chosen = " + ".join(sampler.sources)
    if add_dropout is not None:
        MCDropoutInferer(added_dropout=add_dropout)
        chosen += (
            f". Dropout is ADDED in {len(find_places_for_dropout(found.network))} places. The weights were not trained "
            "with it: compare the labels with the bundle's own. The maps' headers say added_dropout"
        )
    with new_file(output) as partial:
        partial.write_text(json.dumps(_overlay(configs, found, sampler, files), indent=4) + "\n", encoding="utf-8")
    config_files = json.dumps([str(configs.path), str(output)], ensure_ascii=False)
    run_id = [] if configs.run_id() == "run" else [configs.run_id()]
    command = ["python", "-m", "monai.bundle", "run", *run_id, "--config_file", config_files]
    if "bundle_root" in configs.parser:
        command += ["--bundle_root", str(configs.root)]
    print(f"\nChosen: {chosen}.\nWrote {output}. Run it with your usual overrides added:\n\n{shlex.join(command)}")


def _print_findings(configs: BundleConfigs, found: Inspection, flips: str, checkpoints: list[str]) -> None:
    outputs = "probabilities" if found.probe.final_activation else "logits"
    where = "inside each window" if found.samples_inside else "as a whole"
    rows = {
        "Bundle": configs.path,
        "Network": f"{type(found.network).__name__}, {found.num_classes} channel(s) of {outputs}",
        "Activation": f"{found.activation}: {found.activation_reason}",
        "Inferer": f"{type(found.inferer).__name__}, sampled {where}",
        "Dropout": f"{'yes' if found.probe.has_dropout else 'no'}: {found.probe.dropout}",
        "Augmentation": f"yes: intensity changes; {flips}",
        "Ensemble": f"yes: {', '.join(checkpoints)} fit" if checkpoints else "no: it needs --checkpoints",
    }
    if found.mends_inversion:
        rows["Labels"] = "Invertd will leave NormalizeIntensityd alone, which MONAI 1.6.2 would undo on the prediction"
    print("\n".join(f"{name + ':':<14}{text}" for name, text in rows.items()))


def _inferer(configs: BundleConfigs, sampler: Sampler) -> dict[str, object]:
    inferer: dict[str, object] = {"_target_": f"monai_uq.{sampler.kind.__name__}"}
    inferer |= {"inferer": configs.moved("inferer", "uq_inferer"), **sampler.arguments}
    if "num_samples" in inferer:
        inferer["num_samples"] = "@uq_num_samples"
    if sampler.augmentation is not None:
        inferer["augmentation"] = {"_target_": "monai_uq.Augmentation", **sampler.augmentation}
    return inferer


def _overlay(configs: BundleConfigs, found: Inspection, sampler: Sampler, checkpoints: list[str]) -> dict[str, object]:
    evaluator, overlay = configs.evaluator_id, dict[str, object]()
    if "num_samples" in sampler.arguments:
        overlay["uq_num_samples"] = sampler.arguments["num_samples"]
    maps = ["aleatoric", "epistemic"] if found.num_classes > MAX_SAVED_CLASSES else ["prob", "aleatoric", "epistemic"]
    maps = [name for name in maps if name not in found.saved_endings] if found.saved_endings else ["seg", *maps]
    fallback = "@output_dir" if "output_dir" in configs.parser else "uncertainty"
    preprocessing = configs.preprocessing_id()
    overlay |= {
        "uq_maps": maps,
        "uq_output_dir": None if found.saved_endings else fallback,
        "uq_calibration": None,
        "uq_min_dice": None,
        "uq_always_present": None,
        "uq_report_names": False,
        "uq_inferer": _inferer(configs, sampler),
        "uq_postprocessing": {
            "_target_": "monai_uq.SaveUncertaintyd",
            "preprocessing": f"@{preprocessing}"
            if preprocessing
            else f"$@{evaluator}::val_data_loader.dataset.transform",
            "postprocessing": configs.moved("postprocessing", "uq_postprocessing"),
            "output_dir": "@uq_output_dir",
            "maps": "@uq_maps",
            "orig_key": found.image_key,
            "always_present": "@uq_always_present",
            "report_names": "@uq_report_names",
            # A config runs any text that begins with $, and changes others.
            "channel_names": [re.sub(r"[$@%#]", "_", name) for name in structure_names(configs, found.activation)],
            "calibration": "@uq_calibration",
            "min_dice": "@uq_min_dice",
            "network": f"$@{evaluator}::network" if not checkpoints else "$@uq_network",
            "cases": f"$getattr(@{evaluator}::val_data_loader.dataset, 'data', ())",
        },
        # As expressions, which MONAI's check of a bundle's properties accepts in place of the usual ids.
        f"{evaluator}::inferer": "$@uq_inferer",
        f"{evaluator}::postprocessing": "$@uq_postprocessing",
        "finalize": ["$@uq_postprocessing.write_report()", *ensure_tuple(configs.parser.get("finalize", ()))],
    }
    if configs.has_usual_evaluator():
        # Ours takes the same arguments, outlasts a bad scan, and shares the scans among processes.
        overlay[f"{evaluator}::_target_"] = "monai_uq.BatchEvaluator"
        overlay[f"{evaluator}::output_dir"] = "$@uq_postprocessing.output_dir"
        overlay[f"{evaluator}::amp"] = configs.evaluator.get("amp", False)
    if checkpoints:
        network = {"network": configs.moved("network", "uq_network"), "checkpoints": checkpoints}
        overlay["uq_network"] = {"_target_": "monai_uq.load_ensemble", **network}
        overlay[f"{evaluator}::network"] = "$@uq_network"
        overlay |= configs.without_own_weights()
    if "compile" in configs.evaluator:
        # A compiling evaluator replaces the metadata in which the maps travel.
        overlay[f"{evaluator}::compile"] = False
    return overlay
