import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from helpers import dropout_net, noise, refusal, save
from monai.transforms import AsDiscreted, Compose, LoadImaged, SaveImaged
from scan_files import write_dicom, write_nrrd
from viewer_runs import AFFINES, SECOND, SHAPE, SPOT, Client, label, scan, serving

import monai_uq
from monai_uq.cli import main
from monai_uq.runs.masks import digest_of, masks_of
from monai_uq.viewer.guide import places_of
from monai_uq.viewer.places import doubtful_places, notable_voxels

RELEASED = Path(__file__).parents[1] / "released"


def lines(client, case, layers, index=SPOT[2], axis=2):
    return client.get("lines", **client.source(case), axis=axis, index=index, layers=layers)


def test_only_its_own_page_with_its_token_is_answered(client):
    root = client.address.rsplit("/", 2)[0]
    assert root.startswith("http://127.0.0.1:")
    mark = client.source("las") | {"mark": "accepted"}
    assert client.fetch("worklist", headers={"Origin": root})[0] == 200
    for path in ("/", "/worklist", "/static/main.js", f"/{'0' * 32}/worklist", "/%C3%A9/"):
        assert client.fetch(root + path)[0] == 403
    for headers in ({"Host": "example.org"}, {"Host": "localhost.example.org"}, {"Origin": "http://127.0.0.1:1"}):
        assert client.fetch("worklist", headers=headers)[0] == client.fetch("mark", mark, headers)[0] == 403
    assert client.fetch("mark", mark, {"Content-Type": "text/plain"})[0] == 415
    assert [client.fetch("mark", body)[0] for body in ([], {"mark": "accepted"}, mark | {"note": 1})] == [400] * 3
    assert client.get("summary", case="las")["marks"] == {}
    assert [client.fetch(client.server.launch_address)[0] for _ in range(2)] == [200, 403]


def test_only_this_runs_files_are_served(client, out):
    for path in ("cases.csv", "static/../server.py", "static/..%2Fserver.py"):
        assert client.fetch(path)[0] == 404
    assert client.fetch("layout", case="../images") == (422, b"../images: is no case of this run.")
    (out / "las" / "las_seg.nii.gz").unlink()
    (out / "las" / "las_seg.nii.gz").symlink_to(out.parent / "labels" / "las.nii.gz")
    assert b"lies outside the run" in client.fetch("layout", case="las")[1]


def test_the_list_is_searched_filtered_sorted_and_exported(client):
    assert client.listed()[0] == "broken"
    assert client.listed(decision="failed") == client.listed(search="READ broken") == ["broken"]
    assert client.listed(sort="size", descending="true") == ["las", "oblique", "=1+1 <img src=x>", "broken"]
    assert client.listed(by="structure", search="obl") == [("oblique", "liver"), ("oblique", "<b>kidney</b>")]
    client.mark("las", structure="liver", mark="flagged", note="edge")
    assert client.listed(mark="flagged") == client.listed(search="edge") == ["las"]
    (row,) = client.exported(by="structure", structure="liver", mark="flagged")
    assert (row["case"], row["review_mark"], row["review_note"]) == ("las", "flagged", "edge")
    assert float(row["volume_ml"]) == pytest.approx(9 * 9 * 5 * 0.0045)
    size = client.get("summary", case="las")["structures"][0]["size"]
    assert (size["low"], size["spread"]) == (None, float(row["volume_ml_spread"]))


def test_a_case_with_a_rejected_structure_is_not_exported_as_accepted(client):
    client.mark("las", mark="accepted")
    assert client.listed(mark="accepted") == ["las"]
    client.mark("las", structure="liver", mark="rejected")
    assert client.listed(mark="accepted") == []
    (row,) = client.exported(mark="rejected")
    assert (row["review_mark"], row["review_of_structures"]) == ("rejected", "liver: rejected")


def test_a_moved_run_finds_its_scans_or_says_so(tmp_path):
    save(tmp_path / "a" / "scans" / "x.nii", scan())
    save(tmp_path / "saved" / "x.nii.gz", label())
    (tmp_path / "list.csv").write_text("image,site\na/scans/x.nii,Leeds\n")
    monai_uq.predict(tmp_path / "saved", tmp_path / "list.csv", tmp_path / "a" / "out")

    def notices(folder, **options):
        with serving(folder, **options) as client:
            layout = client.get("layout", case="x")
            assert (layout["layers"], client.listed(search="leeds")) == (["outline"], ["x"])
            assert label()[tuple(layout["places"][0])] == 1
            assert len(layout["channels"]) == (not layout["notices"])
            return " ".join(layout["notices"])

    assert not notices(shutil.copytree(tmp_path / "a" / "out", tmp_path / "alone"))
    (tmp_path / "a").rename(tmp_path / "b")
    assert not notices(tmp_path / "b" / "out")
    assert "x.nii: is no longer there. If it has moved, give its new folder with --images" in notices(
        tmp_path / "alone"
    )
    assert not notices(tmp_path / "alone", moved_to=tmp_path / "b")
    save(tmp_path / "b" / "scans" / "x.nii", scan()[1:])
    assert "x.nii: has changed since the run" in notices(tmp_path / "b" / "out")
    assert "is no folder" in refusal(main, ["review", str(tmp_path / "a" / "out")], kind=SystemExit)


def test_a_damaged_or_missing_file_costs_only_its_layer(client, out):
    (out / "las" / "las_aleatoric.nii.gz").write_bytes(b"damaged")
    (out / "las" / "las_seg.nii.gz").unlink()
    layout = client.get("layout", case="las")
    assert layout["layers"] == ["epistemic", "outline", "outlines", "truth"]
    for cause in ("las_aleatoric.nii.gz: cannot be read", "missing: las_seg.nii.gz", "follows the probabilities"):
        assert cause in " ".join(layout["notices"])
    assert client.get("voxel", **client.source("las"), i=5, j=15, k=7)["structures"] == ["liver"]


def test_a_released_run_opens_with_its_scan_and_truth(tmp_path):
    with serving(shutil.copytree(RELEASED / "out", tmp_path / "out"), moved_to=RELEASED) as client:
        (row,), layout = client.get("worklist")["rows"], client.get("layout", case="a")
        assert (row["dice"], [one["size"]["value"] for one in row["structures"]]) == (0.25, [0, 0.70875])
        assert (layout["notices"], len(layout["channels"])) == ([], 1)
        assert {path["layer"] for path in lines(client, "a", "outline,truth", 2)["paths"]} == {"outline", "truth"}
        assert client.mark("a", structure="label 2", mark="accepted")["label 2"]["stale"] is False


@pytest.mark.slow
def test_dicom_with_a_turned_nrrd_label_and_105_structures(tmp_path):
    values = (np.arange(np.prod(SHAPE)) // 90 + 1).reshape(SHAPE).astype(np.uint8)
    values[-1, -1], affine = 105, np.diag([-1, -1.5, 3, 1])
    write_dicom(tmp_path / "ct", scan(), affine)
    save(tmp_path / "saved" / "ct.nii.gz", values, affine)
    write_nrrd(tmp_path / "truth.nrrd", values[::-1], affine @ nib.affines.from_matvec(np.diag([-1, 1, 1]), [29, 0, 0]))
    (tmp_path / "list.csv").write_text("image,label\nct,truth.nrrd\n")
    monai_uq.evaluate(tmp_path / "saved", tmp_path / "list.csv", tmp_path / "out")
    with serving(tmp_path / "out") as client:
        assert len(client.get("summary", case="ct")["structures"]) == 105
        found = client.get("voxel", **client.source("ct"), **dict(zip("ijk", SPOT, strict=True)))
        assert (found["value"], found["structures"]) == (1000, [f"label {values[SPOT]}"])
        assert values[tuple(client.get("place", **client.source("ct"), structure="label 77")["voxel"])] == 77
        outline, truth = (
            [path["path"] for path in lines(client, "ct", name)["paths"]] for name in ("outline", "truth")
        )
        assert outline == truth != []
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert (page.count("<li>"), "The worst 5 of 105 structures" in page) == (5, True)


def test_a_patch_of_doubt_comes_before_a_higher_lone_voxel():
    doubt = np.zeros((60, 60, 60), np.float32)
    doubt[10:14, 40:44, 20:24], doubt[11, 42, 21], doubt[50, 5, 50], doubt[30, 30, 30] = 0.15, 0.2, 0.25, 0.01
    first, second = doubtful_places(*notable_voxels(doubt), np.ones(3))
    assert (doubt[tuple(first)] >= 0.15, max(np.abs(np.subtract(first, (11, 42, 21)))) <= 2) == (True, True)
    assert second == [50, 5, 50]


def test_overlapping_masks_keep_their_values_and_a_digest_sees_one_voxel():
    channels = np.stack([label() == 0, label() > 0, label() == 2], axis=-1)
    whole, core = masks_of(channels, [4, 7])
    assert [(mask.value, mask.holds(np.array([SPOT, SECOND])).tolist()) for mask in (whole, core)] == [
        (4, [True, True]),
        (7, [False, True]),
    ]
    assert digest_of([core]) == digest_of(masks_of(np.asfortranarray(7.0 * channels[..., 2:])))
    channels[SECOND] = False
    assert digest_of([core]) != digest_of(masks_of(channels, [4, 7])[1:])


def test_the_command_prints_its_address_and_shows_nifti_without_torch(out):
    script = """import sys
sys.addaudithook(lambda event, given: event == "import" and given[0] == "torch" and sys.exit("torch is imported"))
from monai_uq.cli import main
main()"""
    command = [sys.executable, "-c", script, "review", out, "--browser", "false"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = Client(process.stdout.readline().split()[-1])
            assert client.get("layout", case="las")["places"] == [list(SPOT), list(SECOND)]
            assert len(lines(client, "las", "outline,truth")["paths"]) == 2
        finally:
            process.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["cardiac_contour_ppca", "hippocampus_surface_ppca"])
def test_a_surfaces_regions_lie_on_its_outline(bundle, real_data, tmp_path):
    pattern = "ACDC/**/patient005_frame01.nii.gz" if "cardiac" in bundle else "*Hippocampus/imagesTr/*_351.nii.gz"
    (row,) = monai_uq.predict(bundle, next(real_data.glob(pattern)), tmp_path).rows
    with serving(tmp_path) as client:
        case = client.server.session.case(*client.source(row["case"]).values())
        assert case.layers == ["outline", "ellipses"]
        assert lines(client, case.name, "ellipses", places_of(case)[0][2])["paths"][0]["path"].count("M") >= 3
    voxels = np.vstack([np.argwhere(mask.inside) + mask.corner for mask in case.label.masks])
    distances = [np.linalg.norm(voxels - centre, axis=1).min() for centre in case.ellipses.centres]
    assert np.median(distances) < 1
    assert 0.3 < np.sqrt(np.median(case.ellipses.doubts)) < 10


def test_a_pipeline_of_the_users_own_shows_its_scan_and_its_own_saved_label(tmp_path):
    preprocessing = LoadImaged("image", ensure_channel_first=True)
    saver = SaveImaged("pred", output_dir=tmp_path / "out", output_postfix="mine", print_log=False)
    postprocessing = monai_uq.SaveUncertaintyd(
        preprocessing, tmp_path / "out", Compose([AsDiscreted("pred", argmax=True), saver])
    )
    item = preprocessing({"image": save(tmp_path / "x.nii.gz", noise(8, 7, 6), AFFINES["las"])})
    with torch.no_grad():
        prediction = monai_uq.MCDropoutInferer(3)(item["image"][None], dropout_net())
    postprocessing(item | {"pred": prediction[0]})
    postprocessing.write_report()
    with serving(tmp_path / "out") as client:
        layout = client.get("layout", case="x")
        assert (layout["notices"], len(layout["channels"])) == (["The outline is that of x_mine.nii.gz."], 1)
        assert layout["layers"] == ["aleatoric", "epistemic", "outline"]
        for tool, is_inside in (("outside", False), ("inside", True)):
            client.edit("x", tool, (4, 3, 2), structure="label 1")
            assert ("label 1" in client.get("voxel", **client.source("x"), i=4, j=3, k=2)["structures"]) == is_inside
