"""From a known prediction to world space, sizes, scores and files."""

import json

import numpy as np
import pytest
import shapely
from helpers import oblique_affine
from known_shapes import ball_mask, circle, placed
from nibabel.affines import apply_affine
from scipy.spatial import ConvexHull
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOLegacy import vtkPolyDataReader

import monai_uq
from monai_uq.io.surface_files import write_contours, write_meshes
from monai_uq.metrics.surface_errors import TrueSurface, measure_surface, summarize_spread
from monai_uq.shapes.meshes import icosphere
from monai_uq.shapes.sizes import label_confidences, label_volumes

STACK, CUBES = oblique_affine((1.5, 1.5, 8)), oblique_affine((2, 2, 2))
RINGS = np.concatenate([circle(6, (3, -2)), circle(9, (3, -2))])


def rings(factor=None, presence=(30.0, 30.0), **options):
    """By default both rings grow and shrink together, by 2% of their radii."""
    factor = 0.02 * (RINGS - (3, -2)) if factor is None else np.broadcast_to(factor, RINGS.shape)
    mean, factor = np.stack([RINGS] * len(presence)), np.stack([factor[..., None]] * len(presence))
    return placed(mean, factor, STACK, (31, 27, len(presence)), presence, **options)


def ball(**options):
    sphere = icosphere(2)[0]
    return placed(6 * sphere + (1, 0, -2), 0.2 * sphere[..., None], CUBES, (21, 19, 23), **options)


def read_vtk(path):
    reader = vtkPolyDataReader()
    reader.SetFileName(str(path))
    reader.Update()
    return reader.GetHeader(), reader.GetOutput()


def test_contours_and_covariances_are_written_in_world_millimetres(tmp_path):
    calibration = {"variance_scale": 4, "interval_level": 0.8}
    write_contours(rings((1.0, 0), (-9.0, 9.0), calibration=calibration)["surface"], tmp_path / "scan", "scan")
    content = json.loads((tmp_path / "scan" / "scan_contours.json").read_bytes())
    assert content["interval_level"] == 0.8
    assert [(it["slice"], it["structure"]) for it in content["contours"]] == [(1, "endocardium"), (1, "epicardium")]
    outer = content["contours"][1]
    world = apply_affine(STACK, np.column_stack([circle(9, (18, 11)), np.ones(50)]))
    np.testing.assert_allclose(outer["mean"], world, atol=1e-6)
    along_first_axis = 4 * np.outer(STACK[:3, 0], STACK[:3, 0])
    np.testing.assert_allclose(outer["covariance"], [1.25 * along_first_axis] * 50, atol=1e-4)
    np.testing.assert_allclose(outer["epistemic_covariance"], [0.25 * along_first_axis] * 50, atol=1e-4)
    assert outer["area_mm2"] == pytest.approx(np.pi * 13.5**2, rel=0.005)
    markup = json.loads((tmp_path / "scan" / "scan_contours.mrk.json").read_bytes())["markups"][1]
    assert (markup["type"], markup["coordinateSystem"]) == ("ClosedCurve", "LPS")
    np.testing.assert_allclose([it["position"] for it in markup["controlPoints"]], world * (-1, -1, 1), atol=1e-3)


def test_labels_keep_the_data_sets_values():
    cavity, whole = (ball_mask((31, 27), (18, 11), radius) for radius in (6, 9))
    assert (rings()["seg"][0, ..., 0].numpy() != 2 * whole + cavity).sum() <= 8


@pytest.mark.parametrize(
    ("presence", "expected"), [((-5, 3, -1, 4, -9, 2), [1, 2, 3]), ((2, -9, 5, 5), [2, 3]), ((-1, -2), [])]
)
def test_the_ventricle_is_one_unbroken_run_of_slices(presence, expected):
    item = rings(presence=np.array(presence, dtype=float))
    assert np.flatnonzero(item["seg"].numpy().any(axis=(0, 1, 2))).tolist() == expected
    assert (label_confidences(item["surface"])[3] > 0) == bool(expected)


@pytest.mark.parametrize(("logit", "expected"), [(9.0, [1, 2, 3]), (np.inf, [0, 1, 2, 3, 4, 5])])
def test_the_run_ends_where_the_contours_jump_to_another_ring(logit, expected):
    mean = RINGS + np.array([-25, 0, 4, 8, 30, 30])[:, None, None] * np.array([1, 0])
    surface = placed(mean, np.zeros((6, 100, 2, 1)), STACK, (91, 27, 6), [logit] * 6)["surface"]
    assert np.flatnonzero(surface.present).tolist() == expected


def test_crossing_contours_are_parted():
    crossing = np.concatenate([circle(8, (3, 0)), circle(9)])[None]
    surface = placed(crossing, np.zeros((1, 100, 2, 1)), STACK, (31, 27, 1))["surface"]
    inner, outer = map(shapely.Polygon, np.split(surface.result.total.mean[0].numpy(), 2))
    assert outer.contains_properly(inner)


def test_volumes_and_their_spread_agree_with_sampled_shapes():
    surface = rings()["surface"]
    samples = surface.result.total.sample(2000, seed=0)[:, 0].numpy()
    inner, outer = (shapely.area(shapely.polygons(ring)) * 2 * 8 / 1000 for ring in np.split(samples, 2, axis=1))
    for value, volumes in ((3, inner), (2, outer - inner)):
        assert label_volumes(surface)[value] == pytest.approx((volumes.mean(), volumes.std()), rel=0.04)
    surface = ball()["surface"]
    volumes = [ConvexHull(sample[0]).volume / 1000 for sample in surface.result.total.sample(500, seed=0)]
    assert label_volumes(surface)[1] == pytest.approx((np.mean(volumes), np.std(volumes)), rel=0.07)


def test_a_doubtful_slice_widens_the_volume_and_lowers_the_confidence():
    sure, unsure = (rings(presence=(30.0, logit))["surface"] for logit in (30.0, 0.1))
    assert label_volumes(unsure)[3][1] > 4 * label_volumes(sure)[3][1]
    assert label_confidences(unsure)[3] < label_confidences(sure)[3] < 1


def test_vtk_reads_the_mesh_with_outward_faces_and_its_uncertainty(tmp_path):
    write_meshes(ball()["surface"], tmp_path / "scan", "scan", 2, seed=0)
    header, mesh = read_vtk(tmp_path / "scan" / "scan_mesh.vtk")
    assert header == "monai_uq 1 uncalibrated SPACE=RAS"
    points = vtk_to_numpy(mesh.GetPoints().GetData())
    np.testing.assert_allclose(points, apply_affine(CUBES, 6 * icosphere(2)[0] + (11, 9, 9)), atol=1e-3)
    faces = vtk_to_numpy(mesh.GetPolys().GetConnectivityArray()).reshape(-1, 3)
    assert (np.linalg.det((points - points.mean(axis=0))[faces]) > 0).all()
    for name, expected in {"aleatoric_std_mm": 0.4, "epistemic_std_mm": 0.2, "band_95_mm": 1.96 * 0.2**0.5}.items():
        np.testing.assert_allclose(vtk_to_numpy(mesh.GetPointData().GetArray(name)), expected, rtol=0.01)
    first, second = (read_vtk(tmp_path / "scan" / f"scan_sample_{number}.vtk")[1] for number in (1, 2))
    assert first.GetNumberOfPolys() == 320
    assert first.GetBounds() != second.GetBounds()


def test_a_known_offset_gives_its_error_coverage_and_likelihood():
    item = rings((2.0, 0))
    voxels = [np.column_stack([RINGS + np.array([15 + 3, 13]), np.full(100, z)]) for z in range(2)]
    truth = TrueSurface(item["surface"].fill(), apply_affine(STACK, voxels))
    errors = measure_surface(item["surface"], truth)
    assert [contour.rmse_mm for contour in errors.slices] == pytest.approx([4.5] * 4)
    np.testing.assert_allclose(errors.squared_radii, 9 / 5, rtol=1e-4)
    summary = summarize_spread(errors, monai_uq.SurfaceCalibration(constant_variance=2))
    assert [summary[f"coverage_{level}"] for level in (30, 50, 95)] == [0, 0, 1]
    assert summary["constant_nll"] == pytest.approx(4.5**2 / 4 + np.log(4 * np.pi))
    assert summary["constant_area_mm2_95"] == pytest.approx(np.pi * 5.991 * 2, rel=1e-3)


def test_a_mesh_errs_by_its_distance_along_the_normal():
    truth = TrueSurface(ball_mask((21, 19, 23), (11, 9, 9), 7.5)[None], None)
    scores = measure_surface(ball()["surface"], truth).scores
    assert scores["normal_distance_mm"] == pytest.approx(3, abs=0.3)
    assert scores["surface_distance_mm"] == pytest.approx(3, abs=0.4)


def test_a_mesh_that_is_inside_out_counts_as_not_found():
    sphere = icosphere(2)[0]
    item = placed(-6 * sphere, sphere[..., None], CUBES, (21, 19, 23))
    assert not item["seg"].any()
    assert label_volumes(item["surface"])[1] == (0, 0)
    assert not item["surface"].present.any()
