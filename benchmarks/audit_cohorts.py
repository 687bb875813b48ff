"""The cohorts of benchmarks/audit.py: a weak tool's masks, spoiled labels, and a large synthetic CT."""

import nibabel as nib
import numpy as np
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import DivisiblePad, RandSpatialCrop, SpatialPad
from monai.utils import set_determinism
from scipy import ndimage


def hearts(data):
    """Return the image and the label of each ACDC stack, by its name."""
    labels = sorted(data.glob("ACDC/training/*/*_gt.nii.gz"))
    return {path.name[:-10]: (path.with_name(path.name.replace("_gt", "")), path) for path in labels}


def hippocampi(data):
    images = sorted(data.glob("Task04_Hippocampus/imagesTr/hippo*.nii.gz"))
    return {path.name[:-7]: (path, path.parents[1] / "labelsTr" / path.name) for path in images}


def read(path):
    return np.asarray(nib.load(path).dataobj)


def save_like(label, like, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = nib.load(like).header.copy()
    header.set_data_dtype(np.uint8)
    header.set_slope_inter(1, 0)
    nib.save(nib.Nifti1Image(label.astype(np.uint8), None, header), path)


def write_list(cases, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [f"{name},{image.absolute()},{label.absolute()}" for name, (image, label) in cases.items()]
    path.write_text("\n".join(["case,image,label", *rows]) + "\n")
    return path


def standardized(path):
    image = torch.from_numpy(read(path).astype(np.float32))
    return (image - image.mean()) / image.std()


def write_weak_masks(training, cases, dims, folder, norm, steps):
    """Train MONAI's U-Net on a few cases, in 2D or 3D, and write its masks of the others."""
    set_determinism(0)
    pairs = [torch.stack([standardized(image), torch.tensor(read(label)).float()]) for image, label in training]
    pairs = [plane for pair in pairs for plane in pair.unbind(-1)] if dims == 2 else pairs
    size, batch = (128, 6) if dims == 2 else (32, 2)
    pairs, crop = list(map(SpatialPad(size), pairs)), RandSpatialCrop(size)
    network = UNet(dims, 1, int(max(pair[1].max() for pair in pairs)) + 1, (16, 32, 48, 64), (2, 2, 2), norm=norm)
    optimizer, loss = (
        torch.optim.Adam(network.parameters(), 5e-3),
        DiceCELoss(to_onehot_y=True, softmax=True, batch=True),
    )
    for _ in range(steps):
        patches = torch.stack([crop(pairs[index]).as_tensor() for index in torch.randint(len(pairs), [batch])])
        optimizer.zero_grad()
        loss(network(patches[:, :1]), patches[:, 1:]).backward()
        optimizer.step()
    network.eval()
    for name, (path, _) in cases.items():
        image = standardized(path)
        padded = DivisiblePad((8, 8, 8 if dims == 3 else 1), method="end")(image[None]).as_tensor()
        with torch.no_grad():
            logits = network(padded.movedim(-1, 0)).movedim(0, -1) if dims == 2 else network(padded[None])[0]
        label = logits.max(dim=0).indices[tuple(map(slice, image.shape))]
        save_like(label.numpy(), path, folder / f"{name}.nii.gz")


SPOILS = ("shifted", "slice missing", "classes swapped", "another scan's", "structure missing", "structure too thick")


def spoiled(label, how, other, rng):
    """Return a label that is wrong in one way. ``other`` is the label of the patient's other phase or side."""
    values, label = np.unique(label)[1:], label.copy()
    if how == "shifted":
        angle = rng.uniform(0, 2 * np.pi)
        return ndimage.shift(label, np.round([4 * np.cos(angle), 4 * np.sin(angle), 0]), order=0)
    if how == "another scan's":
        return ndimage.zoom(other, np.divide(label.shape, other.shape), order=0)
    if how == "slice missing":
        label[..., rng.choice(np.flatnonzero(label.any(axis=(0, 1)))[1:-1])] = 0
    elif how == "classes swapped":
        first, second = rng.choice(values, 2, replace=False)
        label = np.select([label == first, label == second], [second, first], label)
    elif how == "structure missing":
        label[label == rng.choice(values)] = 0
    else:
        value = rng.choice(values)
        label[ndimage.binary_dilation(label == value, ndimage.generate_binary_structure(2, 1)[..., None], 3)] = value
    return label


def synthetic_ct(patient, shape, num_structures=100):
    """Return a body of 384 x 384 x 450 mm with ellipsoids of 2 to 1,000 ml in it, their label, and the affine.

    The patients share an anatomy, and differ in size, position and the places and sizes of the structures.
    """
    anatomy, rng, spacing = (
        np.random.default_rng(0),
        np.random.default_rng(patient + 1),
        (384, 384, 450) / np.array(shape),
    )
    scale, shift = rng.uniform(0.9, 1.05, 3), rng.uniform(-12, 12, 3)
    axes = [
        ((np.arange(n) - n / 2) * step - by) / times
        for n, step, by, times in zip(shape, spacing, shift, scale, strict=True)
    ]
    image, label = np.full(shape, -1000, np.int16), np.zeros(shape, np.uint8)
    image[(axes[0][:, None] / 170) ** 2 + (axes[1] / 135) ** 2 < 1] = -90
    placed = []
    for value, radius in enumerate(
        8 + 54 * np.linspace(1, 0, num_structures) ** 4 + np.linspace(12, 0, num_structures), start=1
    ):
        spots = anatomy.uniform(-1, 1, (200, 3)) * (np.array([135, 105, 200]) - 0.6 * radius)
        centre = max(spots, key=lambda spot: min([np.linalg.norm(spot - at) - size for at, size in placed] or [0]))
        placed.append((centre, radius))
        radii = 0.85 * radius * anatomy.uniform(0.75, 1.25, 3) * rng.uniform(0.9, 1.1, 3)
        reach = [
            ((axis - at) / size) ** 2 for axis, at, size in zip(axes, centre + rng.normal(0, 3, 3), radii, strict=True)
        ]
        box = np.ix_(*(np.flatnonzero(along < 1) for along in reach))
        inside = sum(along[indices] for along, indices in zip(reach, box, strict=True)) < 1
        label[box] = np.where(inside, value, label[box])
        image[box] = np.where(inside, anatomy.choice([-800, 10, 45, 90, 200, 500]) + rng.normal(0, 10), image[box])
    image += rng.integers(-30, 31, shape, dtype=np.int16)
    return image, label, np.diag([*spacing, 1])
