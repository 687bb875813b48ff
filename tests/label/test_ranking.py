from pathlib import Path

import pytest
from label_apps import update_json

from monai_uq.label.ranking import ScoreBook


def order_of(book, names, strategy, count=None):
    last_served = dict.fromkeys(names, 0)
    for time in range(1, (count or len(names)) + 1):
        last_served[case := book.choose(last_served, strategy)] = time
        yield case


@pytest.mark.parametrize(("strategy", "scored"), [("least_confident", "bca"), ("most_epistemic", "abc")])
def test_the_scored_come_first_and_none_twice_while_others_wait(served, cases, strategy, scored):
    book, image = ScoreBook(served), cases[0]["image"]
    for name, confidence, epistemic in [("a", 0.9, 0.3), ("b", 0.0, 0.2), ("c", 0.5, 0.1)]:
        book.write(name, image, "1", scores={"confidence": confidence, "epistemic": epistemic})
    book.write("x", image, "1", error="unreadable")
    assert "".join(order_of(ScoreBook(served), "xuabc", strategy, 10)) == f"{scored}ux{scored}u{scored[0]}"
    assert book.choose({}, strategy) is None


def test_without_weights_the_order_is_a_fixed_shuffle(served):
    served.weights.unlink()
    book, names = ScoreBook(served), [f"patient{number:02}" for number in range(12)]
    assert book.renew(lambda: names, str)["scored"] == 0
    order = list(order_of(book, names, "least_confident"))
    assert order != sorted(order) == names
    assert order == list(order_of(book, names[::-1], "most_epistemic"))


def test_scores_are_renewed_when_the_model_or_the_image_changes(served, cases, tmp_path):
    images = {"broken": str(tmp_path / "broken.nii"), "$good": cases[0]["image"]}
    Path(images["broken"]).write_bytes(b"not an image")

    def renew():
        summary = ScoreBook(served).renew(lambda: list(images), images.get)
        return summary["scored"], list(summary["failed"])

    assert renew() == (1, ["broken"])
    assert ScoreBook(served).outdated(list(images)) == []
    assert renew() == (0, ["broken"])
    Path(cases[1]["image"]).replace(images["$good"])
    assert ScoreBook(served).read("$good").scores == {}
    assert renew() == (1, ["broken"])
    update_json(served.folder / "inference.json", {"seed": 1})
    assert ScoreBook(served).outdated(["$good", "new"]) == ["new", "$good"]
