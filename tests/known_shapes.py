"""Shapes whose geometry is known, and models made from them."""

import numpy as np
import torch
from monai.data import MetaTensor

import monai_uq
from monai_uq.prediction.surface import SurfacePrediction
from monai_uq.shapes.geometry import ring_cells
from monai_uq.shapes.meshes import icosphere

HEART = {"endocardium": [3], "epicardium": [2, 3]}


def circle(radius, centre=(0, 0), count=50):
    angles = 2 * np.pi * np.arange(count) / count
    return radius * np.stack([np.cos(angles), np.sin(angles)], axis=1) + centre


def ball_mask(shape, centre, radii):
    return np.linalg.norm((np.moveaxis(np.indices(shape), 0, -1) - centre) / radii, axis=-1) < 1


def random_shape_model(num_vertices=7, dims=2, num_modes=3, seed=0):
    shapes = np.random.default_rng(seed).normal(size=(12, num_vertices, dims))
    return monai_uq.ShapeModel.fit(shapes, num_modes)


def random_head(shape_model, seed=0, **options):
    torch.manual_seed(seed)
    head = monai_uq.PPCASurfaceHead(5, shape_model, **options)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return head


def random_gaussian(batch=2, num_vertices=5, dims=2, rank=3, seed=0):
    torch.manual_seed(seed)
    mean, factor = torch.randn(batch, num_vertices, dims), torch.randn(batch, num_vertices, dims, rank)
    return monai_uq.VertexGaussian(mean.double(), factor.double(), 0.1 + torch.rand(batch, num_vertices).double())


def dense_covariance(gaussian, index=0):
    factor = gaussian.factor[index].flatten(0, 1).detach().double().numpy()
    return factor @ factor.T + np.diag(np.repeat(gaussian.noise[index].detach().numpy(), gaussian.mean.shape[2]))


def placed(mean, factor, affine, shape, presence=None, calibration=None):
    """The "surface" and "seg" of two rings a slice (Z, 100, 2), or of an icosphere (162, 3)."""
    mean, factor = torch.as_tensor(mean), torch.as_tensor(factor)
    dims = mean.shape[-1]
    cells, structures = (ring_cells(50, 2), HEART) if dims == 2 else (icosphere(2)[1], {"organ": [1]})
    pred = {"mean": mean, "noise": 1e-6 + 0 * mean[..., 0], "aleatoric_factor": factor, "epistemic_factor": factor / 2}
    if dims == 2:
        pred["presence"] = torch.tensor([30.0] * len(mean) if presence is None else presence)
    meta = {"original_affine": affine, "spatial_shape": np.array(shape), "filename_or_obj": "scan.nii.gz"}
    image = MetaTensor(torch.zeros(1, *shape), affine=torch.from_numpy(affine), meta=meta)
    prediction = SurfacePrediction(image, pred, torch.as_tensor(cells), structures)
    surface = prediction.surface.calibrated(monai_uq.SurfaceCalibration(**calibration or {}))
    return {"surface": surface, "seg": prediction.map("seg")}
