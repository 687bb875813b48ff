import pandas as pd
import pytest

from monai_uq import InputError
from monai_uq.studies.cohort import Cohort
from monai_uq.studies.dates import parse_dates
from monai_uq.studies.visits import VisitColumns, Visits


def dates(*texts, order=None):
    return [str(date)[:10] for date in parse_dates(pd.Series(texts), "list.csv", order)]


def test_one_day_in_many_spellings():
    texts = ["2024-02-03", "2024/2/3", "20240203", "3.2.2024", "03.02.24", "3 Feb 2024", "February 3, 2024", "45325"]
    assert set(
        dates(*texts, "03-Feb-24", "Sat 2024-02-03", "3.2.2024 10:15", "2024-02-03T09:30:00+01:00", "2024-02-03 09:30")
    ) == {"2024-02-03"}
    assert dates("", "March 2024") == ["NaT", "2024-03-01"]


def test_the_order_of_day_and_month_comes_from_the_column_or_the_option():
    assert dates("01/02/2024", "31/01/2024")[0] == dates("01/02/2024", order="dmy")[0] == "2024-02-01"
    assert dates("1/2/24", "1/31/24")[0] == dates("01-02-2024", order="mdy")[0] == "2024-01-02"


@pytest.mark.parametrize(
    ("texts", "order", "cause"),
    [
        (["01/02/2024", "2024-05-20"], None, "01/02/2024 may have the day or the month first"),
        (["13/02/2024", "02/13/2024"], None, "the day first in 13/02/2024, and the month in 02/13/2024"),
        (["02/13/2024"], "dmy", "not in the order dmy"),
        *(([text], None, "is no date") for text in ("soon", "3 Feb", "2024", "24-02-03", "2024-31-01", "1.31.2024")),
        (["2024-02-30"], None, "is no date"),
    ],
)
def test_an_unclear_date_is_refused(texts, order, cause):
    with pytest.raises(InputError, match=cause):
        dates(*texts, order=order)


def courses(write_run, rows, **columns):
    run = Cohort.read(write_run([{"size": 1, "patient": "P1"} | row for row in rows]))
    return Visits(run, VisitColumns(**columns)).courses


@pytest.mark.parametrize(
    "names",
    [
        ["2", "10"],
        ["V1", "visit 02", "3.0"],
        ["Screening", "Baseline", "week 6", "M3", "1 year", "final"],
        ["day -7", "day 0", "day 2"],
        ["pre", "post"],
        ["ED", "ES"],
        ["baseline", "follow-up 1", "Follow-up 2"],
        ["31.12.2023", "2024-01-02"],
    ],
)
def test_visits_are_put_in_their_order(write_run, names):
    rows = [{"case": f"c{9 - place}", "Visit ID": name} for place, name in enumerate(names)]
    assert courses(write_run, rows) == [[row["case"] for row in rows]]


def test_dates_or_the_option_order_other_visits(write_run):
    rows = [{"visit": "autumn", "Scan date": "2024-10-01"}, {"visit": "spring", "Scan date": "2024-04-01"}]
    assert courses(write_run, rows) == [["c001", "c000"]]
    rows = [{"visit": row["visit"]} for row in rows]
    assert courses(write_run, rows, visits=["Spring", "Autumn"]) == [["c001", "c000"]]
    with pytest.raises(InputError, match=r"order of patient P1's visits .* --visits"):
        courses(write_run, rows)


def test_a_visit_given_twice_is_refused_unless_a_column_tells_the_scans_apart(write_run):
    rows = [{"visit": visit, "nodule": nodule} for nodule, first in (("a", "1"), ("b", "V1")) for visit in (first, "2")]
    with pytest.raises(InputError, match=r"P1 has the visit 1 twice, in c000 and c001.* --track"):
        courses(write_run, [rows[0], rows[2]])
    assert courses(write_run, rows, track="nodule") == [["c000", "c001"], ["c002", "c003"]]


def test_without_columns_the_names_tell_patients_and_visits(write_run):
    names = ["P1_visit10", "P1_visit2", "P2_post", "P2_pre", "P3_left", "P3_right", "p4_frame01", "p4_frame12"]
    run = Cohort.read(write_run([{"case": name, "size": 1} for name in names]))
    assert Visits(run, VisitColumns()).courses == [names[1::-1], names[3:1:-1], names[6:]]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"visit": "baseline", "date": "2024-03-01"}, {"visit": "month 12", "date": "2023-03-01"}], "contradict"),
        ([{"patient": "007", "visit": "1"}, {"patient": "7", "visit": "2"}], "007 and 7"),
        ([{"patient": "c000", "visit": "1"}, {"patient": "c001", "visit": "2"}], "which scans are one patient's"),
    ],
)
def test_a_list_that_would_reverse_or_double_a_patient_is_refused(write_run, rows, cause):
    with pytest.raises(InputError, match=cause):
        courses(write_run, rows)
