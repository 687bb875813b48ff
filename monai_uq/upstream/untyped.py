"""What MONAI and torch hand over without a type. No module outside this package names ``Any``."""

from collections.abc import Mapping
from typing import Any

# The dictionary that its transforms pass from one to the next, and the copy that one of them returns.
Item = Mapping[Any, Any]
NewItem = dict[Any, Any]
# A bundle's config or metadata, or a part of either, as its parser has read it.
Config = dict[str, Any]
# What ``torch.load`` has read.
Checkpoint = dict[str, Any]
# Whatever a config's code makes, or a data loader, a transform or an engine of the user's gives.
Made = Any
# An argument that is only handed on, to MONAI or through it to the user's network.
HandedOn = Any
# A request to MONAI Label, or what its datastore keeps with an image or a label.
LabelJson = dict[str, Any]
