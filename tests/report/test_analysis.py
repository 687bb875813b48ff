import json

import numpy as np
import pytest
from helpers import noise, read_table, save, volume
from matplotlib.figure import Figure
from monai.data import MetaTensor
from PIL import Image

from monai_uq import CaseMaps, InputError, plot_joint_density, plot_uncertainty_panel, read_run
from monai_uq.cli import main
from monai_uq.io.images import read_image


def write_maps(folder, case, aleatoric):
    for name, value in {"seg": 1, "aleatoric": aleatoric, "epistemic": aleatoric / 10}.items():
        save(folder / case / f"{case}_{name}.nii.gz", np.full((4, 5, 6), value, np.float32))


@pytest.fixture
def figures(monkeypatch):
    """The figures that are saved."""
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: (saved.append(figure), path.touch()))
    return saved


def test_the_command_pools_folds_and_compares_runs_that_have_no_labels(tmp_path):
    write_maps(tmp_path / "=siss $x$" / "fold0", "1", 0.06)
    write_maps(tmp_path / "=siss $x$" / "fold1", "2", 0.12)
    write_maps(tmp_path / "spes", "2", 0.22)
    main(["analyse", str(tmp_path / "=siss $x$"), str(tmp_path / "spes"), "--output_dir", str(tmp_path / "out")])
    means = [(row["run"], row["cases"], row["aleatoric"]) for row in read_table(tmp_path / "out" / "means.csv")]
    assert means == [("'=siss $x$", "2", "0.09"), ("spes", "1", "0.22")]
    bands = [row["epistemic"] for row in read_table(tmp_path / "out" / "bands.csv")]
    assert bands == ["0.006", "0.012", "", "", "", "", "", "0.022"]
    assert sorted(path.name for path in (tmp_path / "out").glob("*.png")) == ["joint_density.png", "panel_2.png"]


def test_folders_that_are_not_one_run_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="holds no CASE/CASE_aleatoric"):
        main(["analyse", str(tmp_path)])
    write_maps(tmp_path / "a", "1", 0.1)
    write_maps(tmp_path / "b", "1", 0.1)
    with pytest.raises(InputError, match="two results for one case"):
        read_run(tmp_path)


def test_the_manifest_of_format_1_opens_and_leaves_out_stale_maps(tmp_path):
    write_maps(tmp_path, "stale", 0.1)
    write_maps(tmp_path, "a", 0.1)
    cases = [{"case": "a", "image": "/data/a.nii.gz", "label": "/data/a_label.nii.gz"}]
    (tmp_path / "evaluation.json").write_text(json.dumps({"format_version": 1, "cases": cases}))
    assert [(case.name, case.truth) for case in read_run(tmp_path)] == [("a", "/data/a_label.nii.gz")]
    (tmp_path / "evaluation.json").write_text(json.dumps({"format_version": 3, "cases": cases}))
    with pytest.raises(InputError, match="Upgrade monai_uq"):
        read_run(tmp_path)
    (tmp_path / "evaluation.json").write_text(json.dumps({"format_version": 2, "cases": [{"case": 1}]}))
    with pytest.raises(InputError, match=r"evaluation.json: is damaged"):
        read_run(tmp_path)


def test_the_joint_density_holds_the_most_uncertain_voxels_of_each_run_on_shared_axes(tmp_path, figures):
    for name, aleatoric in (("low", 0.002), ("high", 0.2)):
        write_maps(tmp_path / name, "1", aleatoric)
    write_maps(tmp_path / "high", "2", 0.02)
    plot_joint_density({name: read_run(tmp_path / name) for name in ("low", "high")}, tmp_path / "density.png", 0.5)
    for ax, aleatoric in zip(figures[0].axes, (0.002, 0.2), strict=False):
        shares, corners = ax.collections[0].get_array(), ax.collections[0].get_coordinates()
        ((row, column),) = np.argwhere(shares.filled(0))
        assert shares[row, column] == 1
        assert corners[row, column].tolist() == pytest.approx([aleatoric, aleatoric / 10], rel=0.1)
        assert ax.get_xlim() == pytest.approx((0.002 / 1.2, 0.2 * 1.2))


def test_the_panel_shows_the_lesions_slice_with_left_on_the_left(tmp_path, figures):
    left_front = np.zeros((6, 8, 5))
    left_front[5, 7, 1] = 1
    las = np.diag([-1.0, 2, 3, 1])
    maps = [MetaTensor(volume(array).as_tensor(), affine=las) for array in (*[left_front] * 3, noise(6, 8, 5))]
    plot_uncertainty_panel({"row": CaseMaps("case", *maps)}, tmp_path / "panel.png")
    ax = next(ax for ax in figures[0].axes if ax.get_title() == "total")
    assert np.argwhere(ax.images[0].get_array()).tolist() == [[7, 0]]
    assert (ax.images[0].origin, ax.get_aspect()) == ("lower", 2)


def test_a_picture_is_shown_as_a_viewer_shows_it_and_claims_no_sides(tmp_path, figures):
    pixels = np.arange(24, dtype=np.uint8).reshape(4, 6)
    Image.fromarray(pixels).save(tmp_path / "slice.png")
    picture = read_image(tmp_path / "slice.png")
    plot_uncertainty_panel({"row": CaseMaps("case", *[picture] * 3, tmp_path / "slice.png")}, tmp_path / "panel.png")
    ax = next(ax for ax in figures[0].axes if ax.get_title() == "image")
    assert ax.images[0].origin == "lower"
    np.testing.assert_allclose(ax.images[0].get_array()[::-1], pixels, atol=1e-4)
    assert not ax.texts
