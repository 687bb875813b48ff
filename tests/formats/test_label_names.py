import json
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import pydicom
import pytest
from dicom_labels import OF_THE_STUDY, write_segmentation
from helpers import read_table, refusal, save
from scan_files import item, save_dicom, write_segments, write_series

import monai_uq
from monai_uq.io.images import read_image
from monai_uq.io.label_tables import value_names
from monai_uq.io.labels import read_label_on

AFFINE = np.diag([1.0, 1, 2, 1])
LABEL = np.zeros((12, 12, 8), np.uint8)
LABEL[1:7, 1:7, 1:6], LABEL[8:11, 8:11, 2:5] = 1, 2
TABLES = {
    "labels.txt": '# ITK-SnAP Label Description File\n 0 0 0 0 0 0 0 "Clear Label"\n'
    '  7 255 0 0 1 1 1 "Left kidney"\n 10 0 255 0 0.5 1 1 "Aorta"\n 11 0 0 255 1 1 1 "Label 11"\n',
    "a_ColorTable.ctbl": "# Color table file\n0 Background 0 0 0 0\n1 (none) 0 0 0 0\n"
    "7 left_kidney 128 174 128 255\n10 aorta 241 214 145 255\n",
    "colours.csv": '"LabelValue","Name","Color_R","Color_G","Color_B","Color_A"\n'
    '7,"left kidney",1,2,3,255\n10,"aorta",4,5,6,255\n',
    "resaved.csv": "Colours;;\nName;Label Value;Color_R\nleft\xa0kidney;7.0;1\n;;\naorta;10;4\n",
    "../FreeSurferColorLUT.txt": "#No. Label Name: R G B A\n0 Unknown 0 0 0 0\n\n7   Left-Kidney  220 248 164 0\n"
    "10  Aorta  0 118 14 0\n" + "".join(f"{value} other-{value} 1 2 3 0\n" for value in range(20, 60)),
}


def write(path, values=(1, 2), names=None):
    image = nib.Nifti1Image(np.array([0, *values], np.uint8)[LABEL], AFFINE)
    if names:
        rows = "".join(f'<Label Key="{value}"><![CDATA[{name}]]></Label>\n' for value, name in names.items())
        text = (
            f"<CaretExtension><VolumeInformation><LabelTable>{rows}</LabelTable></VolumeInformation></CaretExtension>"
        )
        image.header.extensions.append(nib.nifti1.Nifti1Extension(0, f'<?xml version="1.0"?> {text}\n '.encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


@pytest.fixture
def root(tmp_path):
    save(tmp_path / "data/images/a.nii.gz", np.random.default_rng(0).random(LABEL.shape, "f4"), AFFINE)
    write(tmp_path / "saved/a.nii.gz")
    (tmp_path / "data/list.csv").write_text("image,label\nimages/a.nii.gz,labels/a.nii.gz\n")
    return tmp_path


def describe(root, names):
    (root / "data/dataset.json").write_text(json.dumps({"labels": names}))


def dices(root, **options):
    monai_uq.evaluate(root / "saved", root / "data/list.csv", root / "out", **options)
    return {row["structure"]: row["dice"] for row in read_table(root / "out/structures.csv")}


@pytest.mark.parametrize(
    ("values", "names"),
    [((2, 1), {1: "Tumor", 2: "Liver"}), ((1, 2), {1: "Liver", 2: "cancer"}), ((1, 2), {1: "Leber"})],
)
def test_names_that_match_count_and_synonyms_keep_their_values(root, values, names):
    write(root / "data/labels/a.nii.gz", values)
    describe(root, names)
    assert dices(root, labels=["liver", "tumour"]) == {"liver": "1", "tumour": "1"}


@pytest.mark.parametrize(
    ("own", "names"),
    [
        (["liver", "tumour"], {1: "cancer", 2: "liver"}),
        (["liver", "spleen"], {1: "liver", 2: "kidney"}),
        (["left cavity", "right cavity"], {1: "RV", 2: "LV"}),
        (["L1", "L2"], {1: "vertebra L2", 2: "vertebra L1"}),
    ],
)
def test_names_in_conflict_are_refused(root, own, names):
    write(root / "data/labels/a.nii.gz")
    describe(root, names)
    assert f"but the model's are 1={own[0]}, 2={own[1]}" in refusal(dices, root, labels=own)


def test_one_segment_is_not_taken_for_another_organ(root):
    write(root / "saved/a.nii.gz", (1, 0))
    write_segments(root / "data/a.seg.nrrd", (LABEL == 1).astype(np.uint8), AFFINE, [("right kidney", 1, 0)])
    (root / "data/list.csv").write_text("image,label\nimages/a.nii.gz,a.seg.nrrd\n")
    assert "'right kidney'" in refusal(dices, root, labels=["left kidney"])


def test_headers_name_the_values_of_each_member_and_of_the_truth(root):
    (root / "saved/a.nii.gz").unlink()
    write(root / "saved/one/a.nii.gz", (7, 10), {7: "pancreas", 10: "aorta"})
    write(root / "saved/two/a.nii.gz", (3, 7), {3: "pancreas", 7: "aorta"})
    write(root / "data/labels/a.nii.gz", (10, 7), {7: "Aorta", 10: "Pancreas"})
    assert dices(root) == {"pancreas": "1", "aorta": "1"}
    describe(root, {7: "pancreas", 10: "aorta"})
    assert "but dataset.json has 7=pancreas" in refusal(dices, root)


def test_labels_choose_among_the_names_in_a_header(root):
    write(root / "saved/a.nii.gz", (7, 1), {1: "spleen", 7: "liver"})
    write(root / "data/labels/a.nii.gz", (1, 0))
    assert dices(root, labels=["liver"]) == {"liver": "1"}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_names_the_truth(root, table):
    write(root / "data/labels/a.nii.gz", (10, 7))
    (root / "data/labels" / table).write_text(TABLES[table], encoding="utf-16", newline="\r\n")
    assert dices(root, labels=["aorta", "kidney_l"]) == {"aorta": "1", "kidney_l": "1"}


def test_a_long_table_names_only_what_the_predictions_hold(root):
    write(root / "saved/a.nii.gz", (10, 7))
    (root / "saved/lut.txt").write_text(TABLES["../FreeSurferColorLUT.txt"])
    write(root / "data/labels/a.nii.gz", (10, 7))
    assert dices(root) == {"Left-Kidney": "1", "Aorta": "1"}


def test_nothing_else_becomes_a_name(root):
    image = nib.Nifti1Image(LABEL, AFFINE)
    image.header["descrip"], image.header["intent_name"] = "1 liver", "liver"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b'<Label Key="1">liver</Label>'))
    nib.save(image, root / "saved/a.nii.gz")
    write(root / "saved/b.nii.gz")
    texts = {"README.txt": "1 liver\n2 spleen\n", "a.txt": "1 20 30 40 50 60\n", "sizes.csv": "index,name\n1,Smith\n"}
    for name, text in (texts | {"b_ColorTable.ctbl": TABLES["a_ColorTable.ctbl"]}).items():
        (root / "saved" / name).write_text(text)
    assert value_names(root / "saved/a.nii.gz") == {}
    assert value_names(root / "saved/b.nii.gz") == {7: "left_kidney", 10: "aorta"}


def test_a_damaged_table_and_two_that_disagree_are_refused(root):
    (root / "saved/one.txt").write_text(TABLES["labels.txt"] + "12 spleen\n")
    assert "its line '12 spleen'" in refusal(dices, root)
    (root / "saved/one.txt").write_text(TABLES["labels.txt"])
    (root / "saved/two.ctbl").write_text("7 liver 1 2 3 255\n")
    assert "another table beside it" in refusal(value_names, root / "saved/a.nii.gz")


def test_names_are_written_back(root):
    names = {1: "Gefäß <b> & ]]>", 2: "label 2"}
    monai_uq.predict(root / "saved", root / "data/images", root / "out", labels=names)
    assert value_names(root / "out/a/a_seg.nii.gz") == {1: names[1]}
    written = nib.load(root / "out/a/a_seg.nii.gz")
    assert ElementTree.fromstring(written.header.extensions[0].get_content()).findtext(".//Label") == names[1]
    np.testing.assert_array_equal(written.dataobj, LABEL)


def test_a_bundle_gets_a_label_with_its_own_values(root):
    image, names = read_image(root / "data/images/a.nii.gz"), {0: "background", 1: "anterior", 2: "posterior"}
    named = write(root / "named.nii.gz", (2, 1), {1: "Posterior", 2: "Anterior"})
    np.testing.assert_array_equal(read_label_on([image], named, names)[0], LABEL)
    plain = write(root / "plain.nii.gz", (2, 1))
    np.testing.assert_array_equal(read_label_on([image], plain, names, described=value_names(named))[0], LABEL)
    assert "1=tail" in refusal(read_label_on, [image], plain, names, described={1: "tail", 2: "anterior"})


def test_a_training_takes_its_classes_from_the_headers(root):
    write(root / "data/labels/a.nii.gz", (7, 10), {7: "pancreas", 10: "aorta", 11: "spleen"})
    assert monai_uq.read_decathlon(root / "data").labels == {0: "background", 7: "pancreas", 10: "aorta"}


def test_a_model_without_sides_gets_the_segments_of_both(tmp_path):
    series = write_series(tmp_path / "ct", 100.0 * LABEL, AFFINE, **OF_THE_STUDY)
    tags = pydicom.dcmread(write_segmentation(tmp_path / "a.dcm", series, {"a": LABEL == 1, "b": LABEL == 2}))
    for segment, (value, side) in zip(tags.SegmentSequence, [("7771000", "Left"), ("24028007", "Right")], strict=True):
        segment.SegmentLabel = "Lung"
        segment.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [
            item(CodeValue=value, CodingSchemeDesignator="SCT", CodeMeaning=side)
        ]
    path, image = save_dicom(tags, tmp_path / "a.dcm"), read_image(series)
    whole, sided = (read_label_on([image], path, names) for names in ({1: "lung"}, {1: "lung_l", 2: "lung_r"}))
    assert [int((label == value).sum()) for label, value in ((whole, 1), (sided, 1), (sided, 2))] == [207, 180, 27]


def test_our_bundle_is_scored_by_the_names_of_its_data_set(root):
    write(root / "data/labels/a.nii.gz", (2, 1))
    description = {"modality": {"0": "MRI"}, "labels": {"1": "Posterior", "2": "Anterior"}}
    (root / "data/dataset.json").write_text(json.dumps(description))
    run = monai_uq.evaluate("hippocampus_uq", root / "data/list.csv", root / "out", section="all", num_samples=2)
    assert [run.summary[f"true_volume_ml_{value}"] for value in (1, 2)] == pytest.approx([0.36, 0.054])


def test_a_changed_table_is_read_again(root):
    table = write(root / "data/labels/a.nii.gz").with_name("names.ctbl")
    for first, second, dice in (("liver", "spleen", "1"), ("spleen", "liver", "0")):
        table.write_text(f"1 {first} 1 2 3 255\n2 {second} 4 5 6 255\n")
        assert dices(root, labels=["liver", "spleen"]) == {"liver": dice, "spleen": dice}


@pytest.mark.parametrize("other", ["RightKidney", "RIGHTKIDNEY", "KidneyR", "RtKidney", "UpperRightKidney"])
def test_a_side_counts_in_a_name_without_spaces(tmp_path, other):
    path = save(tmp_path / "a.nii.gz", (LABEL == 1).astype(np.uint8), AFFINE)
    path.with_name("a.ctbl").write_text(f"1 {other} 1 2 3 255\n")
    assert f"1={other}" in refusal(read_label_on, [read_image(path)], path, {1: "LeftKidney"})
    assert read_label_on([read_image(path)], path, {2: "right kidney", 3: "upper_kidney_R"}).count_nonzero() == 180


def test_an_interpolated_label_is_not_rounded_when_it_is_renumbered(tmp_path):
    path = save(tmp_path / "a.nii.gz", np.where(LABEL == 1, 1.4, LABEL).astype(np.float32), AFFINE)
    path.with_name("a.ctbl").write_text("1 spleen 1 2 3 255\n2 liver 1 2 3 255\n")
    assert "holds the value 1.4" in refusal(read_label_on, [read_image(path)], path, {1: "liver", 2: "spleen"})
