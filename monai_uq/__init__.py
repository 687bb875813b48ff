"""Aleatoric and epistemic uncertainty for MONAI. The names below are the public interface."""

from monai_uq._version import __version__
from monai_uq.base.errors import InputError, SamplingError
from monai_uq.base.processes import default_device, join_processes
from monai_uq.cases.case import LabelledCases, median_spacing
from monai_uq.cases.decathlon import find_images, read_decathlon
from monai_uq.cases.lesions import find_lesion_images, read_lesion_cases
from monai_uq.cases.pictures import read_pictures
from monai_uq.cases.raters import one_per_rater
from monai_uq.cases.short_axis import find_short_axis_images, read_short_axis_cases
from monai_uq.engines.batch import BatchEvaluator, TaskEvaluator
from monai_uq.engines.startup import find_bundle_root, initialize_run
from monai_uq.handlers.checkpoints import TrainingCheckpoints
from monai_uq.handlers.filled_dice import FilledDice
from monai_uq.handlers.metric import UncertaintyMetric
from monai_uq.handlers.parallel import ParallelTraining
from monai_uq.handlers.progress import InferenceProgress, TrainingProgress
from monai_uq.handlers.schedule import LearningRateSchedule
from monai_uq.handlers.shape_modes import ShapeModesPlot
from monai_uq.handlers.tables import (
    CaseReport,
    SegmentationCalibrator,
    SegmentationScores,
    SurfaceCalibrator,
    SurfaceReport,
    SurfaceScores,
    UncertaintyAnalysis,
)
from monai_uq.inferers.augmentation import AugmentationInferer
from monai_uq.inferers.dropout import find_dropout
from monai_uq.inferers.ensemble import EnsembleInferer
from monai_uq.inferers.kendall_gal import KendallGalInferer
from monai_uq.inferers.mc_dropout import MCDropoutInferer
from monai_uq.inferers.short_axis import ShortAxisInferer
from monai_uq.inferers.surface import SurfaceInferer
from monai_uq.inferers.views import Augmentation
from monai_uq.io.runs import CaseMaps, read_run
from monai_uq.label.stock import ServeLabeld, train_for_stock_app
from monai_uq.losses.kendall_gal import KendallGalLoss
from monai_uq.losses.surface import MarginalLikelihoodLoss, PPCALowerBoundLoss, SurfaceLoss, VertexErrorLoss
from monai_uq.metrics.cumulative import (
    BrierScoreMetric,
    ErrorDetectionMetric,
    FilteredDiceMetric,
    IntervalCoverageMetric,
    IntervalWidthMetric,
    NegativeLogLikelihoodMetric,
    RiskCoverageMetric,
)
from monai_uq.metrics.error_detection import compute_error_auroc
from monai_uq.metrics.ranking import compute_risk_coverage
from monai_uq.models.bundled import SegmentationModel, SurfaceModel
from monai_uq.models.catalogue import bundle_path, copy_bundle, list_bundles
from monai_uq.models.model import Model
from monai_uq.models.networks import build_network
from monai_uq.models.opening import open_model
from monai_uq.models.samplers import build_inferer, build_windows
from monai_uq.networks.dropout_unet import DropoutUNet
from monai_uq.networks.kendall_gal import KendallGalHead
from monai_uq.networks.multiscale_unet import MultiscaleUNet
from monai_uq.networks.nine_conv_net import NineConvSurfaceNet
from monai_uq.networks.surface_heads import DeterministicPCAHead, DirectVertexHead, PPCASurfaceHead
from monai_uq.networks.surface_nets import build_surface_network, surface_outputs
from monai_uq.networks.template_net import TemplateSurfaceNet
from monai_uq.report.analysis import write_analysis
from monai_uq.report.contours import plot_contours
from monai_uq.report.density import plot_joint_density
from monai_uq.report.panel import plot_uncertainty_panel
from monai_uq.report.shapes import plot_mesh, plot_shape_modes
from monai_uq.report.variance_statistics import (
    MeanUncertainty,
    compute_mean_uncertainty,
    compute_uncertainty_by_band,
    compute_uncertainty_by_region,
    find_most_uncertain,
)
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.contours import contour_from_mask
from monai_uq.shapes.gaussian import SurfaceResult, VertexGaussian
from monai_uq.shapes.mesh_fitting import meshes_from_masks
from monai_uq.shapes.placed import PlacedSurface
from monai_uq.shapes.shape_model import ShapeModel
from monai_uq.training.ensembles import load_ensemble, read_ensemble_spec
from monai_uq.training.label_survey import survey_labels
from monai_uq.training.patches import LesionPatchDataset
from monai_uq.training.phantoms import (
    data_or_phantoms,
    write_heart_phantoms,
    write_lesion_phantoms,
    write_organ_phantoms,
    write_picture_phantoms,
)
from monai_uq.training.shape_patches import ShapePatchDataset, prepare_shape_batch
from monai_uq.training.shape_samples import contour_samples, mesh_samples
from monai_uq.training.splits import resumed_split, select_cases, split_by_number, split_cases, split_folds
from monai_uq.training.weights import ModelSpec, load_weights, read_spec, save_weights
from monai_uq.transforms.decomposition import SoftmaxVarianceDecomposition, SoftmaxVarianceDecompositiond
from monai_uq.transforms.drop_in import SaveUncertaintyd
from monai_uq.transforms.intensity import StandardizeIntensity, StandardizeIntensityd
from monai_uq.transforms.inverse import InvertGeometryd
from monai_uq.transforms.loading import LoadCased
from monai_uq.transforms.maps import LabelFromProbabilityd, UnpackUncertaintyd
from monai_uq.transforms.measures import MeasureCased, ScaleTemperatured
from monai_uq.transforms.pictures import LoadPictured
from monai_uq.transforms.preprocessing import build_preprocessing
from monai_uq.transforms.saving import SaveMapsd
from monai_uq.transforms.slices import CropFieldd, OrientStackd, SliceSpacingd
from monai_uq.transforms.structures import StructureMasksd, TraceContoursd
from monai_uq.transforms.surfaces import PlaceSurfaced, SaveSurfaced
from monai_uq.uncertainty.result import UncertaintyResult
from monai_uq.workflow.api import Run, calibrate, evaluate, predict
from monai_uq.workflow.tasks import CalibrateTask, EvaluateTask, PredictTask

__all__ = [
    "Augmentation",
    "AugmentationInferer",
    "BatchEvaluator",
    "BrierScoreMetric",
    "CalibrateTask",
    "CaseMaps",
    "CaseReport",
    "CropFieldd",
    "DeterministicPCAHead",
    "DirectVertexHead",
    "DropoutUNet",
    "EnsembleInferer",
    "ErrorDetectionMetric",
    "EvaluateTask",
    "FilledDice",
    "FilteredDiceMetric",
    "InferenceProgress",
    "InputError",
    "IntervalCoverageMetric",
    "IntervalWidthMetric",
    "InvertGeometryd",
    "KendallGalHead",
    "KendallGalInferer",
    "KendallGalLoss",
    "LabelFromProbabilityd",
    "LabelledCases",
    "LearningRateSchedule",
    "LesionPatchDataset",
    "LoadCased",
    "LoadPictured",
    "MCDropoutInferer",
    "MarginalLikelihoodLoss",
    "MeanUncertainty",
    "MeasureCased",
    "Model",
    "ModelSpec",
    "MultiscaleUNet",
    "NegativeLogLikelihoodMetric",
    "NineConvSurfaceNet",
    "OrientStackd",
    "PPCALowerBoundLoss",
    "PPCASurfaceHead",
    "ParallelTraining",
    "PlaceSurfaced",
    "PlacedSurface",
    "PredictTask",
    "RiskCoverageMetric",
    "Run",
    "SamplingError",
    "SaveMapsd",
    "SaveSurfaced",
    "SaveUncertaintyd",
    "ScaleTemperatured",
    "SegmentationCalibrator",
    "SegmentationModel",
    "SegmentationScores",
    "ServeLabeld",
    "ShapeModel",
    "ShapeModesPlot",
    "ShapePatchDataset",
    "ShortAxisInferer",
    "SliceSpacingd",
    "SoftmaxVarianceDecomposition",
    "SoftmaxVarianceDecompositiond",
    "StandardizeIntensity",
    "StandardizeIntensityd",
    "StructureMasksd",
    "SurfaceCalibration",
    "SurfaceCalibrator",
    "SurfaceInferer",
    "SurfaceLoss",
    "SurfaceModel",
    "SurfaceReport",
    "SurfaceResult",
    "SurfaceScores",
    "TaskEvaluator",
    "TemplateSurfaceNet",
    "TraceContoursd",
    "TrainingCheckpoints",
    "TrainingProgress",
    "UncertaintyAnalysis",
    "UncertaintyMetric",
    "UncertaintyResult",
    "UnpackUncertaintyd",
    "VertexErrorLoss",
    "VertexGaussian",
    "__version__",
    "build_inferer",
    "build_network",
    "build_preprocessing",
    "build_surface_network",
    "build_windows",
    "bundle_path",
    "calibrate",
    "compute_error_auroc",
    "compute_mean_uncertainty",
    "compute_risk_coverage",
    "compute_uncertainty_by_band",
    "compute_uncertainty_by_region",
    "contour_from_mask",
    "contour_samples",
    "copy_bundle",
    "data_or_phantoms",
    "default_device",
    "evaluate",
    "find_bundle_root",
    "find_dropout",
    "find_images",
    "find_lesion_images",
    "find_most_uncertain",
    "find_short_axis_images",
    "initialize_run",
    "join_processes",
    "list_bundles",
    "load_ensemble",
    "load_weights",
    "median_spacing",
    "mesh_samples",
    "meshes_from_masks",
    "one_per_rater",
    "open_model",
    "plot_contours",
    "plot_joint_density",
    "plot_mesh",
    "plot_shape_modes",
    "plot_uncertainty_panel",
    "predict",
    "prepare_shape_batch",
    "read_decathlon",
    "read_ensemble_spec",
    "read_lesion_cases",
    "read_pictures",
    "read_run",
    "read_short_axis_cases",
    "read_spec",
    "resumed_split",
    "save_weights",
    "select_cases",
    "split_by_number",
    "split_cases",
    "split_folds",
    "surface_outputs",
    "survey_labels",
    "train_for_stock_app",
    "write_analysis",
    "write_heart_phantoms",
    "write_lesion_phantoms",
    "write_organ_phantoms",
    "write_picture_phantoms",
]
