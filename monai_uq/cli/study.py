"""The commands study and compare."""

from typing import Any

from monai_uq.cli.options import add_option


def add_study(commands: Any) -> None: ...


def add_study_options(workflow_command: Any) -> None:
    help_ = "also measure structures as one, such as hippocampus=1+2; calibrate with the same"
    add_option(workflow_command, "unions", "--union", nargs="+", action="extend", metavar="NAME=A+B", help=help_)
