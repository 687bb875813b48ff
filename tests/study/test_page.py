"""The questions that a reader asks of a study's page."""

import numpy as np
import pytest
from browser import chromium, resize
from helpers import read_table
from scipy import stats

import monai_uq
from monai_uq.io.tables import write_csv

ARMS, SITES = ("Placebo with standard care", "drug"), ("Universitätsklinikum_Nord_3T", "south")
# The width of A4 within the page's margins, in CSS pixels.
A4 = 688


@pytest.fixture
def trial(write_run):
    """Of 24 labelled patients, p0 shrinks, and the second scan of p1 has failed. The second site has a lower Dice."""
    rng, rows = np.random.default_rng(0), []
    for patient, true in enumerate(rng.normal(1500, 200, 24)):
        for visit in (1, 2):
            own = {"patient": f"p{patient}", "visit": visit, "arm": ARMS[patient % 2], "site": SITES[patient // 12]}
            size = true * (0.7 if (patient, visit) == (0, 2) else 1)
            rows.append(own | {"size": size + rng.uniform(-5, 5), "true": size})
    rows[3] |= {"size": 1, "familiarity": 0.01}
    run = write_run(rows)
    dices = rng.normal(np.repeat([0.9, 0.8], 24), 0.03)
    name = {"structure": "inferior_vena_cava_and_hepatic_veins"}
    structures = [
        row | name | {"dice": dice} for row, dice in zip(read_table(run / "structures.csv"), dices, strict=True)
    ]
    write_csv(structures, run / "with_dice.csv")
    (run / "with_dice.csv").replace(run / "structures.csv")
    return run, dices.reshape(2, 12, 2).mean(axis=2)


@pytest.mark.usefixtures("without_page")
def test_sites_are_compared_by_their_patients_measured_dice(trial, tmp_path):
    run, (north, south) = trial
    found = monai_uq.study(run, tmp_path / "study")
    (row,), welch = (
        found.dice_differences.query("column == 'site'").itertuples(),
        stats.ttest_ind(south, north, equal_var=False),
    )
    assert (row.value, row.difference) == ("south", pytest.approx(south.mean() - north.mean(), abs=1e-6))
    assert (row.low, row.high, row.p) == pytest.approx((*welch.confidence_interval(), welch.pvalue), rel=1e-3)
    assert found.monitoring.query("column == 'site'")["dice"].tolist() == pytest.approx([north.mean(), south.mean()])


@pytest.mark.slow
def test_the_page_says_who_changed_and_prints_whole_on_a4(trial, tmp_path):
    page = monai_uq.study(trial[0], tmp_path / "study").page
    with chromium() as browser:
        browser.get(page.as_uri())

        def rows_under(heading):
            rows = browser.find_elements("xpath", f"//h3[.='{heading}']/following-sibling::div[1]//tbody/tr")
            return [[cell.text for cell in row.find_elements("css selector", "td")] for row in rows]

        changed, (unjudged,) = rows_under("The patients who changed"), rows_under("The changes that cannot be judged")
        text = browser.execute_script("return document.body.innerText")
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
        resize(browser, A4, 20_000)
        too_wide = browser.execute_script(
            "return [...document.querySelectorAll('table, img')].filter(part => part.getBoundingClientRect().right > "
            "innerWidth).map(part => part.innerText.slice(0, 80))"
        )
    patient_of = {row["report_id"]: row["patient"] for row in read_table(page.with_name("changes.csv"))}
    assert (patient_of[changed[0][0]], changed[0][1]) == ("p0", ARMS[0])
    assert (patient_of[unjudged[0]], unjudged[1], unjudged[3:6]) == ("p1", ARMS[1], ["", "", ""])
    assert "unfamiliar" in unjudged[-1]
    assert all(words in text for words in ("(90% interval)", "ICC (95% CI)", "Measured Dice (95% CI)"))
    assert too_wide == []
