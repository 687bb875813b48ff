import shutil
from functools import partial

import numpy as np
import pytest
from helpers import load, read_table, refusal, save
from PIL import Image
from pipelines import Threshold
from scipy.spatial.distance import cdist
from scipy.special import softmax
from studies import AFFINE, label_of, logits_of, write_members, write_study

import monai_uq
from monai_uq.base.functions import function_checksum
from monai_uq.base.regions import Mask
from monai_uq.metrics.diameter import longest_diameter
from monai_uq.prediction.margins import Depths

SPACING = np.array([1, 1.5, 2])


def mean_intensity(mask, image, spacing):
    return image[0][mask].mean()


def probabilities_of(case, member):
    return softmax(logits_of(case, member), axis=3).astype(np.float32)


@pytest.fixture(scope="module", params=[label_of, probabilities_of])
def saved(request, tmp_path_factory):
    """One member, whose calibration on 7 cases allows one miss."""
    root = write_study(tmp_path_factory.mktemp("study"), range(7))
    write_members(root / "saved", 1, range(10), request.param)
    options = {"confidence": 0.5, "margin_share": 0.9, "measures": {"mean": mean_intensity}}
    monai_uq.calibrate(root / "saved", root, root / "fit", 0.75, **options)
    return root


@pytest.mark.parametrize("shape", [(9, 8, 7), (30, 25, 1), (1, 1, 1), (40, 70), (200, 1, 1)])
def test_the_longest_diameter_is_that_of_all_pairs(shape):
    mask = np.random.default_rng(0).uniform(size=shape) < 0.7
    points = np.argwhere(mask) * SPACING[: len(shape)]
    assert longest_diameter(mask, SPACING) == pytest.approx(cdist(points, points).max())


def test_without_probabilities_the_margins_lie_at_one_distance_in_mm():
    mask = label_of(0) == 1
    depths = Depths.of(Mask(1, tuple(slice(0, size) for size in mask.shape), mask), mask.shape, SPACING, None)
    places = np.argwhere(np.ones(mask.shape)) * SPACING
    near = cdist(places, places[mask.ravel()]).min(axis=1) <= 2.6 + 0.5
    np.testing.assert_array_equal(depths.margins(2.6, 0.95).outer.inside.ravel(), near)


def test_the_written_margins_hold_the_truth_as_often_as_the_calibration_allows(saved, tmp_path):
    monai_uq.evaluate(saved / "saved", saved, tmp_path, saved / "fit", margins=True)
    holds = []
    for case in range(7):
        inner, seg, outer = (
            load(next(tmp_path.glob(f"*{case}/*_{name}.nii.gz"))) for name in ("inner_2", "seg", "outer_2")
        )
        assert (inner <= (seg == 2)).all()
        assert (outer >= (seg == 2)).all()
        truth = label_of(case) == 2
        holds.append((truth & (outer == 0)).sum() + (~truth & (inner == 1)).sum() <= 0.1 * truth.sum())
    assert sum(holds) >= 6
    assert 0 <= float(read_table(tmp_path / "structures.csv")[1]["outer_margin_mm"]) < 5


def test_a_measure_is_of_the_files_own_voxels_and_its_interval_holds(saved, tmp_path):
    monai_uq.evaluate(saved / "saved", saved, tmp_path, saved / "fit", measures={"mean": mean_intensity})
    holds = []
    for case, row in enumerate(read_table(tmp_path / "structures.csv")[::2]):
        image, seg = load(saved / "images" / f"case{case:02}.nii.gz"), load(next(tmp_path.glob(f"*{case}/*seg.nii.gz")))
        assert float(row["mean"]) == pytest.approx(image[seg == 1].mean(), rel=1e-5)
        assert float(row["diameter_mm"]) == pytest.approx(longest_diameter(seg == 1, SPACING), rel=1e-5)
        holds.append(
            float(row["mean_low"]) - 1e-5 <= image[label_of(case) == 1].mean() <= float(row["mean_high"]) + 1e-5
        )
    assert sum(holds) == 6


def test_an_evaluation_says_whether_margins_and_measures_held(saved, tmp_path):
    data = write_study(tmp_path / "data", range(7, 10))
    options = {"margins": True, "measures": {"mean": mean_intensity}}
    summary = monai_uq.evaluate(saved / "saved", data, tmp_path, saved / "fit", **options).summary
    margins_hold, means_hold = [], []
    for case, row in enumerate(read_table(tmp_path / "structures.csv")[::2], start=7):
        if row["mean_low"]:
            inner, outer = (load(next(tmp_path.glob(f"*{case}/*_{name}_1.nii.gz"))) for name in ("inner", "outer"))
            truth, image = label_of(case) == 1, load(data / "images" / f"case{case:02}.nii.gz")
            margins_hold.append((truth & (outer == 0)).sum() + (~truth & (inner == 1)).sum() <= 0.1 * truth.sum())
            means_hold.append(float(row["mean_low"]) <= image[truth].mean() <= float(row["mean_high"]))
    assert summary["margin_1_coverage"] == pytest.approx(np.mean(margins_hold))
    assert summary["mean_1_interval_coverage"] == pytest.approx(np.mean(means_hold))


def test_a_changed_function_and_an_unfamiliar_scan_get_no_promise(saved, tmp_path):
    def row(image, function):
        options = {"measures": {"mean": function}, "margins": True}
        monai_uq.predict(saved / "saved", image, tmp_path / "out", saved / "fit", **options)
        return read_table(tmp_path / "out" / "structures.csv")[0], len(list(tmp_path.glob("out/*/*_inner_*")))

    image = saved / "images" / "case00.nii.gz"
    changed, num_masks = row(image, lambda mask, image, spacing: image[0][mask].max())
    assert (changed["mean_low"], bool(changed["diameter_mm_low"]), num_masks) == ("", True, 2)
    shutil.rmtree(tmp_path / "out")
    strange, num_masks = row(save(tmp_path / "case00.nii.gz", -load(image), AFFINE), mean_intensity)
    assert (strange["mean_low"], strange["diameter_mm_low"], num_masks) == ("", "", 0)


def test_a_function_is_known_by_its_parameters_too():
    def closed(q):
        return lambda image: np.percentile(image, q)

    def by_default(q):
        return lambda image, q=q: np.percentile(image, q)

    for make in (closed, by_default, lambda q: partial(np.percentile, q=q), lambda q: closed(np.array([q]))):
        assert function_checksum(make(5)) == function_checksum(make(5)) != function_checksum(make(95))


def test_a_pictures_measure_has_its_mask_and_its_pixels_the_same_way_round(tmp_path):
    picture = np.zeros((20, 31), np.uint8)
    picture[3:9, 12:27] = 7
    Image.fromarray(picture).save(tmp_path / "a.png")
    monai_uq.predict(Threshold(), tmp_path / "a.png", tmp_path / "out", measures={"mean": mean_intensity})
    (row,) = read_table(tmp_path / "out" / "structures.csv")
    assert (float(row["mean"]), float(row["diameter_pixels"])) == pytest.approx((7, np.hypot(5, 14)), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margins": True}, "Margins need a calibration"),
        ({"measures": [mean_intensity]}, "give each function a name"),
        ({"measures": {"volume_ml": mean_intensity}}, "cannot be a column"),
        ({"measures": {"all": lambda mask, image, spacing: image[0][mask]}}, "return one number"),
        ({"measures": {"shifted": lambda mask, image, spacing: image.fill(0)}}, "shifted has failed"),
    ],
)
def test_what_cannot_be_given_is_refused(saved, tmp_path, options, message):
    assert message in refusal(monai_uq.predict, saved / "saved", saved, tmp_path, **options)
