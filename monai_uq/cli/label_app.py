"""The command label-app."""

from pathlib import Path
from pkgutil import resolve_name

from monai_uq.cli.options import (
    MODEL_HELP,
    Commands,
    add_calibration,
    add_command,
    add_identity_option,
    add_labels,
    add_nnunet_options,
    add_num_samples,
    add_option,
    add_tolerance,
)


def add_label_app(commands: Commands) -> None:
    summary = "write a MONAI Label app that shows uncertainty, orders the cases for review and retrains"
    note = "A bundle is copied into DIR, and its config is run as code. The command that starts the server is printed."
    command = add_command(commands, "label-app", "DIR", summary, _write_label_app, note)
    command.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder for the app")
    add_option(command, "--model --bundle MODEL", f"serve {MODEL_HELP}", "hippocampus_uq")
    add_option(command, "--studies PLACE", "serve this folder of images or DICOMweb address", "DIR/studies")
    add_labels(command)
    add_calibration(command)
    meaning = "send a case to review if its Dice may be below D"
    add_option(command, "--min_dice D", meaning, "review all", type=float)
    add_option(command, "--port PORT", "start the server on this port", "8000", type=int)
    model = command.add_argument_group("the model")
    weights = model.add_mutually_exclusive_group()
    meaning = "serve these weights; repeat the option for an ensemble"
    add_option(weights, "--checkpoint PATH", meaning, "the model's own", type=Path, action="append")
    weights.add_argument("--untrained", action="store_true", help="start without weights; default: false")
    meaning = "name the image channels of an untrained bundle of ours"
    add_option(model, "--channels NAME", meaning, "the bundle's", nargs="+")
    meaning = "add uncertainty to your own bundle with this overlay config"
    add_option(model, "--overlay FILE", meaning, "write a new one", type=Path)
    add_num_samples(model)
    add_tolerance(model)
    add_identity_option(model)
    add_nnunet_options(model)


def _write_label_app(studies: str | None = None, port: int = 8000, **options: object) -> None:
    from monai_uq.label.writing import describe_start

    served = resolve_name("monai_uq.label.writing:write_app")(**options)
    if studies is None:
        studies = str(served.folder / "studies")
        Path(studies).mkdir()
    print(describe_start(served, studies, port))
