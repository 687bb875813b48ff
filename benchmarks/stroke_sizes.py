"""Whether the epistemic variance falls with more patients while the aleatoric does not, for stroke_paper.py."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch
from measuring import print_table
from stroke_training import interval, limits, resampled

import monai_uq
from monai_uq.io.tables import write_csv
from monai_uq.report.figures import new_figure, save_figure
from monai_uq.report.variance_statistics import PAPER_BANDS

# With as many steps for all, a network goes through few patients many times, and ends overfitted. The paper stops
# early, so both are measured.
WEIGHTS = {"stopped early": "model.pt", "trained to the end": "last.pt"}
NUM_SAMPLES, VALIDATION_FRACTION, BATCH_SIZE = 10, 0.1, 10
# The paper's table 3: the epistemic variance among the pixels of like aleatoric variance.
BANDS = {f"epistemic_{low}_to_{high}": (low, high) for low, high in pairwise(PAPER_BANDS)}
FIGURES = ("dice", "aleatoric", "epistemic", *BANDS)
PLOTTED = {
    "aleatoric": "Mean aleatoric variance",
    "epistemic": "Mean epistemic variance",
    "epistemic_0.2_to_0.25": "Epistemic at an aleatoric above 0.2",
}


def sums_by_patient(inferer, network, images, truth):
    """Return the numerator and the denominator of each of ``FIGURES`` on the network's grid: (patients, figures, 2)."""
    results = [inferer.predict(batch, network) for batch in images.split(BATCH_SIZE)]
    mean, aleatoric, epistemic = (
        torch.cat([getattr(result, name) for result in results]).flatten(1).double().numpy()
        for name in ("mean", "aleatoric", "epistemic")
    )
    label, every = mean > 0.5, np.ones_like(mean)
    ratios = [(2 * label * truth, label + truth), (aleatoric, every), (epistemic, every)]
    for low, high in BANDS.values():
        in_band = (low < aleatoric) & (aleatoric <= high)
        ratios.append((epistemic * in_band, in_band))
    return np.array([[part.sum(axis=1) for part in ratio] for ratio in ratios]).transpose(2, 0, 1)


def measure(trainings, folder, sizes, num_seeds):
    """Return, by source and weights and then by size, the sums (repeats, patients, figures, 2) of the test patients."""
    sums = defaultdict(dict)
    options = {"activation": "sigmoid", "from_logits": True, "seed": 0}
    dropout = monai_uq.MCDropoutInferer(NUM_SAMPLES, stratified=False, **options)
    ensemble = monai_uq.EnsembleInferer(**options)
    for size in (*sizes, None):
        # Each set of training patients holds the smaller ones. All have the same validation and test patients.
        split = monai_uq.split_cases(trainings.source.cases, VALIDATION_FRACTION, 0, max_training_cases=size)
        count = len(split["training"])
        runs = [folder / str(count) / f"seed_{seed}" for seed in range(num_seeds)]
        for seed, run in enumerate(runs):
            trainings.train(run, split, seed=seed)
        test = [trainings.prepared(case) for case in split["test"]]
        images, labels = (torch.stack([item[key].as_tensor() for item in test]) for key in ("image", "label"))
        truth = labels.flatten(1).numpy()
        for stop, name in WEIGHTS.items():
            spec = monai_uq.read_spec(runs[0] / name)
            networks = [monai_uq.load_weights(monai_uq.build_network(spec), run / name) for run in runs]
            sums["dropout", stop][count] = np.array([sums_by_patient(dropout, one, images, truth) for one in networks])
            sums["ensemble", stop][count] = sums_by_patient(ensemble, networks, images, truth)[None]
    return sums


def estimate(sums, seed):
    """Return the figures, and their bootstrap draws (draws, figures). All sizes draw the same test patients."""
    patients, repeats = resampled(sums.shape[1]), resampled(len(sums), seed)
    drawn = np.array([sums[own][:, whom].sum(axis=(0, 1)) for own, whom in zip(repeats, patients, strict=True)])
    whole = sums.sum(axis=(0, 1))
    return whole[:, 0] / whole[:, 1], drawn[..., 0] / drawn[..., 1]


def compare_sizes(trainings, folder, sizes, num_seeds):
    """Print each figure by the number of training patients, and the ratio of the most patients to the fewest."""
    rows, records = [], []
    for (source, stop), by_size in measure(trainings, folder, sizes, num_seeds).items():
        estimates = {size: estimate(sums, seed=size) for size, sums in by_size.items()}
        for size, (values, draws) in estimates.items():
            rows.append([source, stop, size, *map(interval, values, draws.T)])
            for name, value, (low, high) in zip(FIGURES, values, map(limits, draws.T), strict=True):
                head = {"source": source, "weights": stop, "patients": size, "figure": name}
                records.append(head | {"value": value, "low": low, "high": high})
        (fewest, of_fewest), *_, (most, of_most) = estimates.values()
        rows.append([source, stop, "most / fewest", *map(interval, most / fewest, (of_most / of_fewest).T)])
    print_table(["Source", "Weights", "Patients", *FIGURES], rows)
    write_csv(records, folder / "variances.csv")
    plot(records, folder / "variances.png")


def plot(records, path):
    figure = new_figure(12, 3.8)
    for ax, (name, title) in zip(figure.subplots(1, len(PLOTTED)), PLOTTED.items(), strict=True):
        lines = defaultdict(list)
        for record in (record for record in records if record["figure"] == name):
            lines[record["source"], record["weights"]].append(
                [record[key] for key in ("patients", "value", "low", "high")]
            )
        for (source, stop), points in lines.items():
            sizes, values, low, high = np.transpose(points)
            colour, style = "C0" if source == "dropout" else "C1", "o-" if stop == "stopped early" else "s--"
            ax.plot(sizes, values, style, color=colour, label=f"{source}, {stop}")
            ax.fill_between(sizes, low, high, color=colour, alpha=0.15, linewidth=0)
        ax.set(title=title, xscale="log", xlabel="Training patients", ylim=(0, None))
        ax.set_xticks(sizes, [f"{size:g}" for size in sizes])
        ax.minorticks_off()
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=len(lines))
    save_figure(figure, path)
