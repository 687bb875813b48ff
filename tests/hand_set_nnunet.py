"""Real nnU-Net folders whose few weights are set by hand, so that they can have any number of classes.

A class is a point of a grid, such as (3, 7), and is likeliest where the image's channels are near those values.
"""

import json

import numpy as np
import torch

NETWORK = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
LAYERS = {"n_stages": 2, "features_per_stage": 2, "kernel_sizes": 3, "strides": [1, 2], "conv_bias": True}
LAYERS |= {"n_conv_per_stage": 1, "n_conv_per_stage_decoder": 1}


def write_nnunet(folder, grid, patch_size, spacing, num_folds=2, mirror_axes=(2,), noise=0.01, lead=2, **other_plans):
    """Write a model with ``prod(grid)`` classes and ``len(grid)`` channels.

    Its passes differ by ``noise``. At a class's own point, its logit has this ``lead`` over its neighbours'.
    """
    layers = LAYERS | {"conv_op": f"torch.nn.Conv{len(patch_size)}d"}
    configuration = {
        "architecture": {"network_class_name": NETWORK, "arch_kwargs": layers, "_kw_requires_import": ["conv_op"]},
        "patch_size": patch_size,
        "spacing": spacing,
        "preprocessor_name": "DefaultPreprocessor",
        "normalization_schemes": ["NoNormalization"] * len(grid),
        "use_mask_for_norm": [False] * len(grid),
    }
    for part in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{part}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{part}_kwargs"] = {"is_seg": part == "seg", "order": 1, "force_separate_z": None}
    plans = {
        "configurations": {"3d_fullres": configuration},
        "image_reader_writer": "NibabelIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {str(channel): {} for channel in range(len(grid))},
    }
    description = {
        "channel_names": {str(channel): f"T{channel + 1}" for channel in range(len(grid))},
        "labels": {"background": 0} | {f"organ {value}": value for value in range(1, int(np.prod(grid)))},
        "file_ending": ".nii.gz",
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plans.json").write_text(json.dumps(plans | other_plans))
    (folder / "dataset.json").write_text(json.dumps(description))
    for fold in range(num_folds):
        torch.manual_seed(fold)
        write_fold(folder, fold, weights(grid, layers, noise, lead), mirror_axes)
    return folder


def write_fold(folder, fold, network_weights, mirror_axes):
    checkpoint = {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "3d_fullres"}}
    checkpoint |= {"network_weights": network_weights, "inference_allowed_mirroring_axes": mirror_axes}
    (folder / f"fold_{fold}").mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")


@torch.no_grad()
def weights(grid, layers, noise, lead):
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    points = torch.from_numpy(np.indices(grid).reshape(len(grid), -1).T).float()
    network = get_network_from_plans(NETWORK, layers, ["conv_op"], len(grid), len(points), deep_supervision=False)
    for weight in network.parameters():
        weight.normal_(0, noise)
    first, last = network.encoder.stages[0][0].convs[0].conv, network.decoder.stages[0].convs[0].conv
    head = network.decoder.seg_layers[0]
    for channel in range(len(grid)):
        # Each channel passes through the skip connection.
        for kernel in (first.weight[channel, channel], last.weight[channel, 2 + channel]):
            kernel.view(-1)[kernel.numel() // 2] = 1
    head.weight.zero_().flatten(1)[:, : len(grid)] = 2 * lead * points
    head.bias[:] = -lead * points.square().sum(dim=1)
    return network.state_dict()


def image_of(label, grid):
    """Return the channels (C, *spatial) in which such a model finds ``label``."""
    return np.stack(np.unravel_index(label, grid)).astype(np.float32)
