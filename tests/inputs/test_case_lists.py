import datetime

import numpy as np
import openpyxl
import pytest
from helpers import save
from scan_files import write_dicom

import monai_uq
from monai_uq import InputError, find_images, read_decathlon
from monai_uq.cases.lesions import find_lesion_images
from monai_uq.cases.short_axis import find_short_axis_images
from monai_uq.cases.study_columns import with_study_columns

PLAIN = "case,image,label\nZoë,scans/é 1.nii,drawn/1.nii\n007,scans/2.nii,drawn/2.nii\n"
SAVED = {
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "Excel on Windows": PLAIN.replace(",", ";").replace("/", "\\").replace("\n", "\r\n").encode("cp1252"),
    "Unicode text": PLAIN.replace(",", "\t").encode("utf-16"),
    "separator line": f"sep=;\n{PLAIN.replace(',', ';')}".encode(),
    "title and empty rows": f"Images,,\n,,\n{PLAIN},,\n\n".encode(),
    "empty columns": ("," + PLAIN.replace("\n", ",,\n,")).encode(),
    "spaces and quotes": PLAIN.replace(",", " , ").replace("scans/2.nii ", '"""scans/2.nii"""').encode(),
    "headings": PLAIN.replace("case,image,label", "Case ID,Image path,Mask").encode(),
    "notes": PLAIN.replace("\n", ',"a, b;\nc"\n').encode(),
}


def write(folder, text):
    (folder / "cases.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "cases.csv"


@pytest.fixture
def root(tmp_path):
    for value in (1, 2):
        save(tmp_path / "drawn" / f"{value}.nii", np.full((2, 2, 2), 2.0 * value))
    return tmp_path


@pytest.mark.parametrize("form", SAVED)
def test_a_list_as_a_spreadsheet_saves_it(root, form):
    source = read_decathlon(write(root, SAVED[form]))
    assert source.cases == [
        {"case": "007", "image": str(root / "scans/2.nii"), "label": str(root / "drawn/2.nii")},
        {"case": "Zoë", "image": str(root / "scans/é 1.nii"), "label": str(root / "drawn/1.nii")},
    ]
    assert list(source.labels) == [0, 2, 4]


def test_a_description_beside_the_list_names_the_labels(root):
    (root / "dataset.json").write_text('{"modality": {"0": "T1"}, "labels": {"2": "head"}}')
    source = read_decathlon(write(root, PLAIN))
    assert (source.channels, source.labels) == (["T1"], {0: "background", 2: "head"})


def test_cases_are_named_after_their_files(tmp_path):
    cases = find_images(write(tmp_path, "image\na/t1.nii\nb/t1.nii\n/data/c.nrrd\n"))
    assert [(case["case"], case["image"]) for case in cases][1:] == [
        ("b_t1", str(tmp_path / "b/t1.nii")),
        ("c", "/data/c.nrrd"),
    ]


def test_accents_that_macos_has_stored_apart_name_the_same_file_and_case(tmp_path):
    path = save(tmp_path / "Zoe\u0308.nii", np.ones((2, 2, 2)))
    cases = find_images(write(tmp_path, "image\nZoë.nii\n"))
    assert path.samefile(cases[0]["image"])
    assert monai_uq.select_cases(cases, {"training": ["Zoë"]}, "training") == cases


def test_a_column_of_dicom_folders_is_a_sequence_and_one_of_other_folders_is_not(tmp_path):
    write_dicom(tmp_path / "series", np.ones((2, 2, 2)), np.eye(4))
    path = write(tmp_path, f"case,DWI,Source,Note,label\na,series,{tmp_path},{'long ' * 99},a.nii\n")
    assert monai_uq.read_lesion_cases(path).channels == ["dwi"]


def test_a_column_for_each_sequence(tmp_path):
    path = write(tmp_path, "Patient,T1,FLAIR,Age,Lesion\nx,p1_t1.nii,p1_flair.nii,61,p1_msk.nii\n")
    source = monai_uq.read_lesion_cases(path)
    assert (source.channels, source.cases[0]["case"], source.cases[0]["patient"]) == (["flair", "t1"], "p1", "x")
    images = [str(tmp_path / f"p1_{name}.nii") for name in ("flair", "t1")]
    assert source.cases[0]["image"] == find_lesion_images(path, ["FLAIR", "T1"])[0]["image"] == images


def test_a_hearts_patient_comes_from_its_column(tmp_path):
    path = write(tmp_path, "image,patient,label\na.nii,x,a.mrk.json\nb.nii,x,b.mrk.json\n")
    assert [case["patient"] for case in find_short_axis_images(path)] == ["x", "x"]
    assert monai_uq.read_short_axis_cases(path)[1]["landmarks"] == str(tmp_path / "b.mrk.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no row of headings"),
        ("a.nii\nb.nii\n", "no row of headings"),
        ("image,case\n", "lists no cases"),
        ("image,case\na.nii,a\n,b\n", "line 3 has no image"),
        ("image,patient\na.nii,N/A\nb.nii,N/A\n", "line 2 has no patient"),
        ("image,case\na,1.nii,a\n", "line 2 has more cells"),
        ("image,Image path\na.nii,b.nii\n", "needs one column 'image', but has 2"),
        ("image,case\na.nii,../a\n", "line 2 .* cannot name a folder"),
        ("image,case\na.nii,a\nb.nii,A\n", "both are case"),
    ],
)
def test_a_faulty_list_is_named_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        find_images(write(tmp_path, text))


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_gives_what_its_sheet_shows(tmp_path):
    path, day = tmp_path / "cases.xlsx", datetime.datetime(2024, 3, 1)
    rows = [["Images"], [], [None, "Case ID", "Image path", "Age", "Date"], [None, 7, "scans\\Ж.nii ", 61.0, day]]
    book = write_workbook(path, clinical=[["case", "label"], ["a", "benign"]], scans=rows)
    book["scans"]["B4"].number_format = "000"
    book.save(path)

    (case,) = with_study_columns(find_images(path), path)

    assert (case.name, case.images) == ("007", (tmp_path / "scans" / "Ж.nii",))
    assert case.columns == {"Age": "61", "Date": "2024-03-01"}


def test_a_workbook_that_is_unclear_or_cannot_be_read_is_refused_with_the_fix(tmp_path):
    path, rows = tmp_path / "cases.xlsx", [["image", "age"], ["a.nii", 5]]
    book = write_workbook(path, old=rows, new=rows)
    with pytest.raises(InputError, match="the sheets old, new all list images"):
        find_images(path)
    book["new"].sheet_state = "hidden"
    book.save(path)
    assert len(find_images(path)) == 1
    write_workbook(path, scans=[rows[0], ["a.nii", "=2+3"]])
    with pytest.raises(InputError, match="formula in B2 has never been calculated"):
        find_images(path)
    for name, message in (("cases.xlsx", "cannot be read as a workbook"), ("cases.ods", "Save it as .xlsx")):
        (tmp_path / name).write_bytes(b"PK")
        with pytest.raises(InputError, match=message):
            find_images(tmp_path / name)


def test_a_patients_id_wins_over_the_name_which_reaches_no_table(tmp_path):
    path = write(tmp_path, "Patient name,Patient ID,image,Age,Label\nAnn,p1,a.nii,061,benign\n")
    (case,) = with_study_columns(find_images(path), path, with_labels=True)
    assert (case["patient"], case["columns"], "label" in case) == ("p1", {"Age": "061", "Label": "benign"}, False)


def test_the_rows_of_several_raters_share_their_columns(root):
    path = write(root, "image,label,rater,site,read\na.nii,drawn/1.nii,x,A,May\na.nii,drawn/2.nii,y,A,June\n")
    (case,) = with_study_columns(find_images(path), path, with_labels=True)
    assert case["columns"] == {"site": "A", "read": "May; June"}
    assert case["label"] == [str(root / "drawn" / name) for name in ("1.nii", "2.nii")]
