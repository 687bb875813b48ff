"""Segmentations and structure sets as careless or unusual programs write them."""

import copy

import numpy as np
import pydicom
import pytest
from dicom_labels import OF_THE_STUDY, read_masks, write_segmentation
from helpers import noise, read_table, refusal, save
from nibabel.affines import apply_affine, from_matvec
from scan_files import TO_LPS, item, save_dicom, write_series, write_structure_set

import monai_uq

SHAPE, AFFINE = (31, 29, 12), np.diag([1.0, 1, 2, 1])
SCAN = noise(*SHAPE).round()


def box(x, y, size, slices=(3, 4, 5)):
    mask = np.zeros(SHAPE, dtype=bool)
    mask[x : x + size, y : y + size, slices] = True
    return mask


def square(x, y, size):
    """Along the outer edges of the pixels of that box."""
    return np.array([(0, 0), (size, 0), (size, size), (0, size)]) + np.array([x, y]) - 0.5


def code(value, meaning, **more):
    return [item(CodeValue=value, CodingSchemeDesignator="SCT", CodeMeaning=meaning, **more)]


def slices_of(series):
    return sorted(map(pydicom.dcmread, series.iterdir()), key=lambda tags: tags.TriggerTime)


def volumes(saved, scans, out, **options):
    monai_uq.predict(saved, scans, out, **options)
    return {(row["case"], row["structure"]): float(row["volume_ml"]) for row in read_table(out / "structures.csv")}


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("export") / "ct", SCAN, AFFINE, **OF_THE_STUDY)


@pytest.fixture
def segmentation(series, tmp_path):
    """Gives the tags of a sound file, for a test to spoil."""

    def tags_of(kind="BINARY", masks=None, **options):
        masks = masks or {"liver": box(4, 4, 10), "cyst": box(20, 4, 5)}
        return pydicom.dcmread(write_segmentation(tmp_path / "sound.dcm", series, masks, kind, **options))

    return tags_of


def with_pixels(tags, change):
    tags.PixelData = np.asarray(change(tags.pixel_array), dtype=np.uint8).tobytes()


def of_frame(tags, group, index=0):
    return tags.PerFrameFunctionalGroupsSequence[index].get(group)[0]


def padded(*axes):
    return lambda frames: np.packbits(frames.reshape(len(frames), *axes), axis=-1, bitorder="little")


SPOILED = {
    "ones of 255": ("FRACTIONAL", lambda tags: with_pixels(tags, lambda pixels: pixels > 0), "holds only 0 and 1"),
    "above the maximum": ("FRACTIONAL", lambda tags: tags.update({"MaximumFractionalValue": 1}), "reach 255"),
    "bytes as bits": ("FRACTIONAL", lambda tags: tags.update({"BitsAllocated": 1}), "bytes of pixels"),
    "padded rows": ("BINARY", lambda tags: with_pixels(tags, padded(29, 31)), "bytes of pixels"),
    "padded frames": ("BINARY", lambda tags: with_pixels(tags, padded(-1)), "bytes of pixels"),
    "cut short": ("BINARY", lambda tags: tags.update({"PixelData": tags.PixelData[:-20]}), "bytes of pixels"),
    "too few places": ("BINARY", lambda tags: tags.PerFrameFunctionalGroupsSequence.pop(), "places of 5"),
    "undescribed frame": ("BINARY", lambda tags: tags.SegmentSequence.pop(), "segment 2, which it does not describe"),
    "undescribed value": ("LABELMAP", lambda tags: with_pixels(tags, lambda pixels: 2 * pixels), "the value 4"),
    "one number twice": ("BINARY", lambda tags: tags.SegmentSequence[1].update({"SegmentNumber": 1}), "one number"),
    "liver as padding": (
        "LABELMAP",
        lambda tags: tags.add_new("PixelPaddingValue", "US", 1),
        "also the segment 'liver'",
    ),
    "another slice": (
        "BINARY",
        lambda tags: of_frame(tags, "PlanePositionSequence").update({"ImagePositionPatient": [0, 0, 20]}),
        "from the slice on which it says",
    ),
}


@pytest.mark.parametrize(("kind", "spoil", "cause"), SPOILED.values(), ids=SPOILED)
def test_a_segmentation_that_contradicts_itself_is_refused(series, segmentation, tmp_path, kind, spoil, cause):
    tags = segmentation(kind)
    spoil(tags)
    message = refusal(read_masks, save_dicom(tags, tmp_path / "spoiled.dcm"), series)
    assert "spoiled.dcm" in message
    assert cause in message


def test_faint_probabilities_are_an_empty_structure(series, segmentation, tmp_path):
    masks = {"liver": 0.9 * box(4, 4, 10) + 0.1 * box(2, 2, 14), "cyst": box(20, 4, 5) / 255}
    read = read_masks(save_dicom(segmentation("FRACTIONAL", masks), tmp_path / "faint.dcm"), series)
    assert (read["liver"].sum(), read["cyst"].sum()) == (300, 0)


@pytest.mark.parametrize(("liver", "background", "has_padding"), [(1, 255, True), (0, 255, True), (0, 1, False)])
def test_the_background_is_known_by_its_code(series, segmentation, tmp_path, liver, background, has_padding):
    tags = segmentation("LABELMAP", {"liver": box(4, 4, 10)})
    with_pixels(tags, lambda pixels: np.where(pixels, liver, background))
    tags.SegmentSequence[0].update({"SegmentNumber": background, "SegmentLabel": "Hintergrund"})
    tags.SegmentSequence[1].SegmentNumber = liver
    tags.pop("PixelPaddingValue", None)
    if has_padding:
        tags.add_new("PixelPaddingValue", "US", background)
    saved = save_dicom(tags, tmp_path / "saved" / "map.dcm").parent
    assert volumes(saved, series, tmp_path / "out") == {("ct", "liver"): 0.6}


def test_coded_sides_are_part_of_a_name_and_nothing_else_is(series, segmentation, tmp_path):
    labels = ["Lung", "Lung", "Kidney", "Kidney", "Tumour", "Femur_L", "Segment_7"]
    tags = segmentation(masks={str(k): box(4 * k, 0, 1 + k % 4) for k in range(len(labels))})
    left, right = code("7771000", "Links"), code("G-A100", "Rechts")
    for segment, label in zip(tags.SegmentSequence, labels, strict=True):
        segment.SegmentLabel, segment.SegmentDescription = label, "drawn right after the scan"
    for index, side in {0: right, 1: left, 5: left, 6: left}.items():
        tags.SegmentSequence[index].SegmentedPropertyTypeCodeSequence[
            0
        ].SegmentedPropertyTypeModifierCodeSequence = side
    for index, side in {2: left, 3: right, 4: left}.items():
        tags.SegmentSequence[index].AnatomicRegionSequence = code("1", "Organ", AnatomicRegionModifierSequence=side)
    path = save_dicom(tags, tmp_path / "saved" / "sides.dcm")
    names = ["Lung right", "Lung left", "Kidney left", "Kidney right", "Tumour", "Femur_L", "Segment_7"]
    assert list(read_masks(path, series)) == names
    found = volumes(path.parent, series, tmp_path / "out", labels=["lung_right", "lung_left"])
    assert found == {("ct", "lung_right"): 0.006, ("ct", "lung_left"): 0.024}
    tags.SegmentSequence[5].SegmentLabel = "Femur_R"
    assert "'Femur_R' is coded as lying on the left" in refusal(read_masks, save_dicom(tags, path), series)


def contours(images, rings, kind="CLOSED_PLANAR", slices=(3, 4, 5)):
    return [
        item(
            ContourImageSequence=[item(ReferencedSOPInstanceUID=images[z].SOPInstanceUID)],
            ContourGeometricType=kind,
            NumberOfContourPoints=len(ring),
            ContourData=apply_affine(TO_LPS @ AFFINE, [(*point, z) for point in ring]).round(2).ravel().tolist(),
        )
        for z in slices
        for ring in rings
    ]


def structure_set(path, series, regions):
    """Tags with the given contours for each name."""
    tags = pydicom.dcmread(write_structure_set(path, series, dict.fromkeys(regions, box(0, 0, 0)), AFFINE))
    for region, own in zip(tags.ROIContourSequence, regions.values(), strict=True):
        region.ContourSequence = own
    return tags


OUTER, INNER, RING = square(4, 4, 20), square(9, 9, 10), box(4, 4, 20) & ~box(9, 9, 10)
AREAS = {
    "crossing": ([square(4, 4, 10), square(8, 4, 10)], box(4, 4, 10) | box(8, 4, 10)),
    "repeated": ([INNER, INNER], box(9, 9, 10)),
    "repeated backwards": ([INNER, np.roll(INNER[::-1], 1, axis=0)], box(9, 9, 10)),
    "drawn round twice": ([[*INNER, *INNER]], box(9, 9, 10)),
    "hole": ([INNER, OUTER], RING),
    "repeated with its hole": ([OUTER, INNER, OUTER, INNER], RING),
    "hole at the edge": ([OUTER, square(4, 9, 5) - (0.01, 0)], box(4, 4, 20) & ~box(4, 9, 5)),
    "crossing holes": ([OUTER, INNER, square(6, 6, 5)], RING & ~box(6, 6, 5)),
    "island": ([OUTER, INNER, square(12, 12, 2)], RING | box(12, 12, 2)),
    "keyhole": ([[*OUTER, OUTER[0], INNER[0], *INNER[::-1]]], RING),
    "keyhole that turns the same way": ([[*OUTER, OUTER[0], *INNER, INNER[0]]], RING),
    "figure of eight": (
        [[(3.5, 3.5), (5.5, 3.5), (5.5, 7.5), (7.5, 7.5), (7.5, 5.5), (3.5, 5.5)]],
        box(4, 4, 2) | box(6, 6, 2),
    ),
    "one point": ([[(7, 7)]], box(7, 7, 1)),
    "between the centres": ([[(7.1, 7.1), (7.4, 7.1), (7.1, 7.4)], INNER], box(7, 7, 1) | box(9, 9, 10)),
    "through the centres, rounded": ([np.array([(4, 4), (8, 4), (8, 8), (4, 8)]) + 0.04], box(4, 4, 5)),
}


@pytest.mark.parametrize(("rings", "expected"), AREAS.values(), ids=AREAS)
def test_no_contour_cancels_or_is_dropped(series, tmp_path, rings, expected):
    tags = structure_set(tmp_path / "plan", series, {"GTV": contours(slices_of(series), rings)})
    np.testing.assert_array_equal(read_masks(save_dicom(tags, tmp_path / "plan"), series)["GTV"], expected)


def test_the_kinds_of_contour(series, tmp_path):
    images = slices_of(series)
    point, line = contours(images, [[(2, 2)]], "POINT"), contours(images, [[(2, 5), (2, 6)]], "OPEN_PLANAR")
    regions = {
        "lone voxels": point,
        "marker": point,
        "catheter": line,
        "xor": contours(images, [square(4, 4, 10), square(8, 4, 10)], "CLOSEDPLANAR_XOR"),
        "with crumbs": contours(images, [INNER]) + point + line,
        "open but returning": contours(images, [[*INNER, INNER[0]]], "OPEN_PLANAR"),
    }
    tags = structure_set(tmp_path / "plan", series, regions)
    tags.RTROIObservationsSequence = [item(ReferencedROINumber=9, RTROIInterpretedType="GTV")]
    masks = read_masks(save_dicom(tags, tmp_path / "plan"), series)
    counts = {"lone voxels": 3, "marker": 0, "xor": 240, "with crumbs": 309, "open but returning": 300}
    assert {name: mask.sum() for name, mask in masks.items()} == counts


def test_a_structure_set_that_contradicts_itself_is_refused(series, tmp_path):
    images = slices_of(series)
    sound = structure_set(tmp_path / "plan", series, {name: contours(images, [INNER]) for name in ("GTV", "CTV")})
    spoiled = {
        cause: copy.deepcopy(sound)
        for cause in ("declares 9", "is open", "from the slice", "structure 5", "one number")
    }
    first = {cause: tags.ROIContourSequence[0].ContourSequence[0] for cause, tags in spoiled.items()}
    first["declares 9"].NumberOfContourPoints = 9
    first["is open"].ContourGeometricType = "OPEN_PLANAR"
    first["from the slice"].ContourImageSequence[0].ReferencedSOPInstanceUID = images[9].SOPInstanceUID
    spoiled["structure 5"].ROIContourSequence[0].ReferencedROINumber = 5
    spoiled["one number"].StructureSetROISequence[0].ROINumber = 8
    for cause, tags in spoiled.items():
        message = refusal(read_masks, save_dicom(tags, tmp_path / f"{cause[:2]}.dcm"), series)
        assert f"{cause[:2]}.dcm" in message
        assert cause in message


@pytest.mark.parametrize("stated", [{"SliceThickness": 2}, {"SliceThickness": 2, "SpacingBetweenSlices": 8}, {}])
def test_a_sparse_structure_keeps_to_its_slices(series, segmentation, tmp_path, stated):
    mask = box(4, 4, 5, [2, 6, 10])
    tags = segmentation(masks={"lesion": mask})
    measures = item(PixelSpacing=[1, 1], **stated)
    tags.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence = [measures]
    save_dicom(tags, tmp_path / "segmentation" / "a.dcm")
    write_structure_set(tmp_path / "contours" / "a.dcm", series, {"lesion": mask}, AFFINE)
    for form in ("segmentation", "contours"):
        assert volumes(tmp_path / form, series, tmp_path / f"{form}_out") == {("ct", "lesion"): 0.15}


@pytest.mark.parametrize(("scans_thickness", "num_slices"), [(6, 3), (2, 9)])
def test_thick_frames_are_told_from_overlapping_slices(tmp_path, scans_thickness, num_slices):
    series = write_series(tmp_path / "ct", SCAN, AFFINE, SliceThickness=scans_thickness, **OF_THE_STUDY)
    tags = pydicom.dcmread(write_segmentation(tmp_path / "a.dcm", series, {"lesion": box(4, 4, 5, [2, 5, 8])}))
    tags.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence = [item(PixelSpacing=[1, 1], SliceThickness=6)]
    assert read_masks(save_dicom(tags, tmp_path / "a.dcm"), series)["lesion"].sum() == 25 * num_slices


def test_contours_of_a_thicker_series_fill_its_slices(series, tmp_path):
    """The file lists fewer images than the scan has, which tells this from a sparse structure."""
    tags = structure_set(tmp_path / "plan", series, {"GTV": contours(slices_of(series), [INNER])})
    listed = tags.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0].RTReferencedSeriesSequence[0]
    listed.ContourImageSequence = [item(ReferencedSOPInstanceUID=one.SOPInstanceUID) for one in slices_of(series)]
    finer = save(
        tmp_path / "a.nii", SCAN.repeat(3, axis=2), AFFINE @ from_matvec(np.diag([1, 1, 1 / 3]), [0, 0, -1 / 3])
    )
    read = read_masks(save_dicom(tags, tmp_path / "plan"), finer)
    np.testing.assert_array_equal(read["GTV"], box(9, 9, 10).repeat(3, axis=2))


@pytest.mark.parametrize("same_space", [False, True])
def test_each_series_gets_its_own_contours(tmp_path, same_space):
    first = write_series(tmp_path / "export" / "ct1", SCAN, AFFINE)
    shared = ["PatientID", "StudyInstanceUID", *["FrameOfReferenceUID"] * same_space]
    second = write_series(
        first.with_name("ct2"), -SCAN, AFFINE, **{name: slices_of(first)[0].get(name) for name in shared}
    )
    tags = structure_set(tmp_path / "a", first, {"GTV": contours(slices_of(first), [INNER])})
    other = structure_set(tmp_path / "b", second, {"GTV": contours(slices_of(second), [square(2, 2, 5)])})
    other.StructureSetROISequence[0].ROINumber = other.ROIContourSequence[0].ReferencedROINumber = 1
    for name in ("ReferencedFrameOfReferenceSequence", "StructureSetROISequence", "ROIContourSequence"):
        tags.get(name).extend(other.get(name))
    plan = save_dicom(tags, tmp_path / "saved" / "plan.dcm")
    assert volumes(plan.parent, first.parent, tmp_path / "out") == {("ct1", "GTV"): 0.6, ("ct2", "GTV"): 0.15}
    converted = save(tmp_path / "a.nii", SCAN, AFFINE)
    assert "plan.dcm: holds the outlines of several series" in refusal(read_masks, plan, converted)


@pytest.mark.parametrize("frame", [{}, {"ReferencedFrameNumber": 1}], ids=["by image", "by its only frame"])
def test_each_phase_gets_its_own_contours(tmp_path, frame):
    cine = write_series(tmp_path / "cine", np.stack([SCAN, -SCAN], axis=3), AFFINE)
    images = slices_of(cine)
    both = contours(images[:12], [INNER]) + contours(images[12:], [square(2, 2, 5)])
    for contour in both:
        contour.ContourImageSequence[0].update(frame)
    plan = save_dicom(structure_set(tmp_path / "a", cine, {"cavity": both}), tmp_path / "saved" / "plan.dcm")
    found = volumes(plan.parent, cine, tmp_path / "out")
    assert found == {("cine_phase01", "cavity"): 0.6, ("cine_phase02", "cavity"): 0.15}
    assert "several series or phases" in refusal(read_masks, plan, save(tmp_path / "a.nii", SCAN, AFFINE))


def test_each_phase_gets_its_own_frames(segmentation, tmp_path):
    tags = segmentation()
    space = {"FrameOfReferenceUID": tags.FrameOfReferenceUID}
    cine = write_series(tmp_path / "cine", np.stack([SCAN, -SCAN], axis=3), AFFINE, **space)
    images = slices_of(cine)
    tags.ReferencedSeriesSequence[0].SeriesInstanceUID = images[0].SeriesInstanceUID
    for groups in tags.PerFrameFunctionalGroupsSequence:
        segment, z = groups.SegmentIdentificationSequence[0], groups.PlanePositionSequence[0].ImagePositionPatient[2]
        source = images[12 * (segment.ReferencedSegmentNumber - 1) + round(z / 2)]
        groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID = source.SOPInstanceUID
        segment.ReferencedSegmentNumber = 1
    path = save_dicom(tags, tmp_path / "both.dcm")
    assert [read_masks(path, cine, phase)["liver"].sum() for phase in (0, 1)] == [300, 75]
    assert "several series or phases" in refusal(read_masks, path, save(tmp_path / "a.nii", SCAN, AFFINE))
