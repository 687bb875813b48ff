import pytest
import torch
from helpers import dropout_net

from monai_uq import (
    EnsembleInferer,
    InputError,
    ModelSpec,
    load_ensemble,
    read_ensemble_spec,
    save_weights,
    select_cases,
)

IMAGE = torch.randn(1, 1, 4, 5, 6, generator=torch.Generator().manual_seed(0))
STORED = {
    "plain": lambda weights: weights,
    "beside an optimiser": lambda weights: {"state_dict": weights, "epoch": 3},
    "distributed": lambda weights: {"model": {f"module.{name}": it for name, it in weights.items()}},
}


def write_folds(folder, pattern, seeds=(0, 1, 2), store=STORED["plain"]):
    for fold, seed in enumerate(seeds):
        path = folder / pattern.format(fold)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(store(dropout_net(seed=seed).state_dict()), path)


@pytest.mark.parametrize(
    ("pattern", "form"), list(zip(["fold_{}/model.pt", "{}/models/model.pt", "fold{}.pth"], STORED, strict=True))
)
def test_members_give_their_own_eval_outputs(tmp_path, pattern, form):
    write_folds(tmp_path, pattern, store=STORED[form])
    (tmp_path / "._fold0.pth").write_bytes(b"left by macOS")
    result = EnsembleInferer().predict(IMAGE, load_ensemble(dropout_net(seed=9).train(), tmp_path).train())
    p = torch.stack([dropout_net(seed=seed)(IMAGE).softmax(dim=1) for seed in range(3)])
    torch.testing.assert_close(result.epistemic, p.var(dim=0, correction=0))


def test_each_checkpoint_is_read_once(tmp_path, monkeypatch):
    paths, read, load = [tmp_path / "0.pt", tmp_path / "1.pt"], [], torch.load
    for seed, path in enumerate(paths):
        save_weights(dropout_net(seed=seed), ModelSpec("mine", ["T1"], {0: "background", 1: "organ"}, {}), path)
    monkeypatch.setattr(torch, "load", lambda path, **options: read.append(path) or load(path, **options))
    load_ensemble(dropout_net(), tmp_path)
    assert read == paths


def test_what_is_no_ensemble_is_refused(tmp_path):
    write_folds(tmp_path / "twice", "{}.pt", seeds=(0, 1, 0))
    write_folds(tmp_path / "one", "{}.pt", seeds=(0,))
    write_folds(tmp_path / "run", "{}.pt")
    (tmp_path / "run" / "last.pt").touch()
    for name, message in {
        "twice": r"0.pt and .*2.pt: hold the same",
        "one": "two or more",
        "run": "one training",
    }.items():
        with pytest.raises(InputError, match=message):
            load_ensemble(dropout_net(), tmp_path / name)
    with pytest.raises(InputError, match=r"0.pt: these weights do not fit"):
        load_ensemble(dropout_net(out_channels=2), tmp_path / "twice")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (lambda: dropout_net(), "two or more networks"),
        (lambda: [dropout_net()] * 2, "identical outputs"),
        (lambda: [dropout_net(), dropout_net(out_channels=2)], "must predict the same classes"),
    ],
)
def test_members_that_cannot_disagree_are_refused(members, message):
    with pytest.raises(InputError, match=message):
        EnsembleInferer()(IMAGE, members())


def test_a_case_that_any_member_has_learnt_from_tests_nothing(tmp_path):
    splits = [{"training": ["a"], "test": ["b", "c"]}, {"training": ["b"], "test": ["a", "c"]}]
    for fold, split in enumerate(splits):
        save_weights(dropout_net(seed=fold), ModelSpec("x", ["T1"], {0: "no"}, {}, split), tmp_path / f"{fold}.pt")
    cases = [{"case": name, "image": "x"} for name in "abc"]
    assert select_cases(cases, read_ensemble_spec(tmp_path).split) == cases[2:]
    save_weights(dropout_net(seed=2), ModelSpec("x", ["T2"], {0: "no"}, {}), tmp_path / "2.pt")
    with pytest.raises(InputError, match="must share their channels"):
        load_ensemble(dropout_net(), tmp_path)
