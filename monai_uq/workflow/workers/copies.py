"""Which models can predict in a copy of this process, and which can do so without anybody noticing."""

import torch
from monai.transforms import Lambda, Lambdad

from monai_uq.base.processes import can_fork
from monai_uq.inferers.network_state import as_members, modules_of
from monai_uq.models.identity import identity_key, is_unnamed
from monai_uq.models.model import Model
from monai_uq.models.pipeline import NetworkModel, PipelineModel
from monai_uq.prediction.way_back import steps_of
from monai_uq.upstream.torch_internals import has_forward_hooks


def may_fork(model: Model) -> bool:
    """Return whether a copy of this process can predict with a model. A copy can use no GPU."""
    return can_fork() and model.device.type == "cpu" and not torch.cuda.is_initialized() and _is_all_seen(model)


def may_move_unasked(model: Model) -> bool:
    """Return whether a model may be run in other processes, although the user has not asked for that.

    A measure, a transform, a function or a hook of the user's own may collect something in a variable, and there it
    would change only a copy. The code of a bundle's folder cannot reach the user's variables.
    """
    if model.options.measures or not _is_all_seen(model):
        return False
    if not isinstance(model, NetworkModel):
        return True
    members = as_members(model.network)
    steps = steps_of(model.preprocessing) + (model.postprocessing.steps if isinstance(model, PipelineModel) else [])
    has_own_code = any(map(_may_be_the_users, steps)) or not all(isinstance(one, torch.nn.Module) for one in members)
    return not (any(map(has_forward_hooks, modules_of(members))) or (has_own_code and not model.reopen))


def _is_all_seen(model: Model) -> bool:
    """Return whether all of a model can be seen. Another may hold a session or a connection that no copy can use."""
    if isinstance(model, NetworkModel):
        return not is_unnamed(identity_key(model.network))
    return type(model).__module__.startswith("monai_uq.")


def _may_be_the_users(step: object) -> bool:
    is_of_a_library = type(step).__module__.partition(".")[0] in ("monai", "monai_uq")
    return not is_of_a_library or isinstance(step, Lambda | Lambdad)
