"""Aleatoric and epistemic uncertainty for MONAI. The names below are the public interface."""

from monai_uq._version import __version__
from monai_uq.bundle import bundle_path, copy_bundle, default_device, find_bundle_root, initialize_run, list_bundles
from monai_uq.data.cases import LabelledCases, median_spacing
from monai_uq.data.decathlon import find_images, read_decathlon
from monai_uq.data.lesions import find_lesion_images, read_lesion_cases
from monai_uq.data.patches import LesionPatchDataset
from monai_uq.data.phantoms import data_or_phantoms, write_lesion_phantoms, write_organ_phantoms
from monai_uq.data.runs import CaseMaps, read_run
from monai_uq.data.splits import select_cases, split_cases, split_folds
from monai_uq.errors import InputError, SamplingError
from monai_uq.handlers.analysis import UncertaintyAnalysis
from monai_uq.handlers.checkpoints import TrainingCheckpoints
from monai_uq.handlers.progress import InferenceProgress, TrainingProgress
from monai_uq.handlers.schedule import LearningRateSchedule
from monai_uq.handlers.scores import SegmentationScores
from monai_uq.inferers.dropout import find_dropout
from monai_uq.inferers.kendall_gal import KendallGalInferer
from monai_uq.inferers.mc_dropout import MCDropoutInferer
from monai_uq.losses.kendall_gal import KendallGalLoss
from monai_uq.metrics.error_detection import compute_error_auroc
from monai_uq.metrics.variance_statistics import (
    MeanUncertainty,
    compute_mean_uncertainty,
    compute_uncertainty_by_band,
    compute_uncertainty_by_region,
    find_most_uncertain,
)
from monai_uq.networks.dropout_unet import DropoutUNet
from monai_uq.networks.kendall_gal import KendallGalHead
from monai_uq.networks.multiscale_unet import MultiscaleUNet
from monai_uq.networks.weights import ModelSpec, load_weights, read_spec, save_weights
from monai_uq.report.analysis import write_analysis
from monai_uq.report.density import plot_joint_density
from monai_uq.report.panel import plot_uncertainty_panel
from monai_uq.transforms.decomposition import SoftmaxVarianceDecomposition, SoftmaxVarianceDecompositiond
from monai_uq.transforms.intensity import StandardizeIntensity, StandardizeIntensityd
from monai_uq.transforms.inverse import InvertGeometryd
from monai_uq.transforms.loading import LoadCased
from monai_uq.transforms.maps import LabelFromProbabilityd, UnpackUncertaintyd
from monai_uq.transforms.saving import SaveMapsd
from monai_uq.uncertainty.result import UncertaintyResult

__all__ = [
    "CaseMaps",
    "DropoutUNet",
    "InferenceProgress",
    "InputError",
    "InvertGeometryd",
    "KendallGalHead",
    "KendallGalInferer",
    "KendallGalLoss",
    "LabelFromProbabilityd",
    "LabelledCases",
    "LearningRateSchedule",
    "LesionPatchDataset",
    "LoadCased",
    "MCDropoutInferer",
    "MeanUncertainty",
    "ModelSpec",
    "MultiscaleUNet",
    "SamplingError",
    "SaveMapsd",
    "SegmentationScores",
    "SoftmaxVarianceDecomposition",
    "SoftmaxVarianceDecompositiond",
    "StandardizeIntensity",
    "StandardizeIntensityd",
    "TrainingCheckpoints",
    "TrainingProgress",
    "UncertaintyAnalysis",
    "UncertaintyResult",
    "UnpackUncertaintyd",
    "__version__",
    "bundle_path",
    "compute_error_auroc",
    "compute_mean_uncertainty",
    "compute_uncertainty_by_band",
    "compute_uncertainty_by_region",
    "copy_bundle",
    "data_or_phantoms",
    "default_device",
    "find_bundle_root",
    "find_dropout",
    "find_images",
    "find_lesion_images",
    "find_most_uncertain",
    "initialize_run",
    "list_bundles",
    "load_weights",
    "median_spacing",
    "plot_joint_density",
    "plot_uncertainty_panel",
    "read_decathlon",
    "read_lesion_cases",
    "read_run",
    "read_spec",
    "save_weights",
    "select_cases",
    "split_cases",
    "split_folds",
    "write_analysis",
    "write_lesion_phantoms",
    "write_organ_phantoms",
]
