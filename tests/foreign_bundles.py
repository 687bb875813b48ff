"""Bundles as other people write them, with the shapes of pipeline that the model zoo has."""

import json

import torch
import yaml
from helpers import noise, oblique_affine, save
from monai.bundle import ConfigParser
from scipy.ndimage import gaussian_filter

SHAPE = (20, 18, 10)


class TwoOutputs(torch.nn.Conv3d):
    def forward(self, image):
        return {"features": image, "classes": super().forward(image).softmax(dim=1)}


def step(name, keys="image", **options):
    return {"_target_": name, "keys": keys, **options}


def invert(**options):
    return step("Invertd", "pred", transform="@preprocessing", orig_keys="image", **options)


def unet(spatial_dims=3, **options):
    sizes = {"in_channels": 1, "out_channels": 3, "channels": [4, 8], "strides": [2], "num_res_units": 1}
    return {"_target_": "UNet", "spatial_dims": spatial_dims, **sizes, **options}


def segresnet(in_channels, out_channels):
    sizes = {"in_channels": in_channels, "out_channels": out_channels, "blocks_down": [1, 1], "blocks_up": [1]}
    return {"_target_": "SegResNet", **sizes, "dropout_prob": 0.2}


LOAD = step("LoadImaged", ensure_channel_first=True)
RESAMPLE = [step("Orientationd", axcodes="RAS", labels=None), step("Spacingd", pixdim=[1.5, 1.5, 2])]
NORMALIZE = step("NormalizeIntensityd")
SOFTMAX, ARGMAX = step("Activationsd", "pred", softmax=True), step("AsDiscreted", "pred", argmax=True)
WINDOWS = {"_target_": "SlidingWindowInferer", "roi_size": [12, 12, 12], "sw_batch_size": 4}
# Network, preprocessing, inferer and postprocessing.
PIPELINES = {
    "no_dropout": (
        unet(),
        [LOAD, *RESAMPLE, step("ScaleIntensityd")],
        WINDOWS,
        [SOFTMAX, invert(nearest_interp=False), ARGMAX],
    ),
    "sigmoid_regions": (
        segresnet(4, 3),
        [step("LoadImaged", image_only=False), NORMALIZE | {"nonzero": True, "channel_wise": True}],
        WINDOWS,
        [
            step("Activationsd", "pred", sigmoid=True),
            invert(nearest_interp=False, meta_keys="pred_meta_dict"),
            step("AsDiscreted", "pred", threshold=0.5),
            step("Lambdad", "pred", func="$lambda regions: 4 * regions[:1]"),
        ],
    ),
    "no_activation": (
        unet(dropout=0.15),
        [LOAD, *RESAMPLE, NORMALIZE],
        WINDOWS,
        [ARGMAX, step("KeepLargestConnectedComponentd", "pred", applied_labels=[1, 2]), invert()],
    ),
    "many_sided_classes": (
        segresnet(1, 20),
        [LOAD, *RESAMPLE, NORMALIZE | {"nonzero": True}, step("ScaleIntensityd", minv=-1, maxv=1)],
        WINDOWS | {"mode": "gaussian", "padding_mode": "replicate"},
        [SOFTMAX, ARGMAX, invert()],
    ),
    "slices": (
        unet(2),
        [LOAD, step("ScaleIntensityd")],
        {"_target_": "SliceInferer", "roi_size": [24, 24], "spatial_dim": 2},
        [SOFTMAX, invert(nearest_interp=False), ARGMAX],
    ),
}


def write_bundle(root, pipeline, changes=(), training=None, labels=None, ending="json"):
    """A bundle with seeded weights and one image. ``changes`` are overrides of its config."""
    network, pre, inferer, post = PIPELINES[pipeline]
    images = [gaussian_filter(noise(*SHAPE, seed=seed), 1.5) for seed in range(network["in_channels"])]
    files = [str(save(root / "data" / f"scan{'_x' * n}.nii.gz", it, oblique_affine())) for n, it in enumerate(images)]
    saver = step("SaveImaged", "pred", output_dir="@output_dir", output_postfix="seg", resample=False)
    weights = {"load_path": "$@bundle_root + '/models/model.pt'", "load_dict": {"model": "@network"}}
    config = {
        "bundle_root": ".",
        "output_dir": "$@bundle_root + '/eval'",
        "network_def": network,
        "network": "$@network_def.to('cpu')",
        "preprocessing": {"_target_": "Compose", "transforms": pre},
        "dataset": {
            "_target_": "Dataset",
            "data": [{"image": files if len(files) > 1 else files[0]}],
            "transform": "@preprocessing",
        },
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "inferer": inferer,
        "postprocessing": {"_target_": "Compose", "transforms": [*post, saver]},
        "handlers": [{"_target_": "CheckpointLoader", **weights}],
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "cpu",
            "val_data_loader": "@dataloader",
            **{name: f"@{name}" for name in ("network", "inferer", "postprocessing")},
            "val_handlers": "@handlers",
        },
        "evaluating" if pipeline == "slices" else "run": ["$@evaluator.run()"],
    }
    parser = ConfigParser(json.loads(json.dumps(config)))
    parser.update(dict(changes))
    (root / "configs").mkdir()
    (root / "configs" / f"inference.{ending}").write_text((json.dumps if ending == "json" else yaml.dump)(parser.get()))
    metadata = {"network_data_format": {"outputs": {"pred": {"channel_def": labels or {}}}}}
    metadata |= {f"{name}version": "1" for name in ("", "monai_", "pytorch_", "numpy_")}
    (root / "configs" / "metadata.json").write_text(json.dumps(metadata))
    if training is not None:
        (root / "configs" / "train.json").write_text(json.dumps({"train": {"random_transforms": training}}))
    write_weights(parser["network_def"], root / "models" / "model.pt")
    return root


def write_weights(network, path, seed=0):
    torch.manual_seed(seed)
    path.parent.mkdir(exist_ok=True)
    torch.save(ConfigParser({"network": network}).get_parsed_content("network").state_dict(), path)
