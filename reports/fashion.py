"""Write reports/fashion: `python -m reports.fashion`, with Debian's dataset-fashion-mnist."""

import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import ndimage
from sklearn.datasets import load_digits

import bayesuq as bq
from benchmarks.fashion import BATCH_SIZE, CNN, read_images, train_network
from benchmarks.harness import peak_mb

FOLDER = Path(__file__).with_suffix("")
NUM_STEPS = 5000
COLUMNS = {
    "accuracy": "Accuracy",
    "nll": "NLL",
    "ece": "ECE",
    "conformal_coverage": "Conformal coverage",
    "conformal_region_size": "Conformal set size",
}
LEVEL = 0.95


class Trained:
    """The network as Flax runs it, as a `bq.Predictor`."""

    def __init__(self, variables):
        self._probs = jax.jit(lambda x: jax.nn.softmax(CNN().apply(variables, x)))

    def predict(self, data):
        batches = np.array_split(data["x"], -(-len(data["x"]) // 500))
        probs = np.concatenate([self._probs(batch) for batch in batches])
        return SimpleNamespace(kind="categorical", probs=probs)

    def observed(self, data):
        return data["y"]


def held_out_sets():
    """Rows for the temperature, rows for conformal calibration, and the test sets."""
    images, random = read_images("t10k"), np.random.default_rng(0)
    tuning, calibration, clean = (
        {name: values[rows] for name, values in images.items()}
        for rows in np.split(random.permutation(10_000), [2000, 5000])
    )
    noisy = clean["x"] + random.normal(0, 40, clean["x"].shape)
    digits = ndimage.zoom(load_digits().images * 255 / 16, (1, 3.5, 3.5), order=1)
    tests = {
        "clean": clean,
        "noisy": clean | {"x": noisy.clip(0, 255).astype(np.uint8)},
        "rotated": clean | {"x": ndimage.rotate(clean["x"], 15, (1, 2), reshape=False, order=1)},
        "digits": {"x": digits[..., None].astype(np.uint8)},
    }
    return tuning, calibration, tests


def fit_all(train, tuning):
    """The model, each method's fit, and its CPU seconds."""
    fits, costs = {}, {}

    def add(label, make):
        start = time.process_time()
        fits[label] = make()
        costs[label] = time.process_time() - start
        print(f"{label}: {costs[label]:.0f} CPU seconds", flush=True)
        return fits[label]

    variables = add("trained", lambda: train_network(train, 0, NUM_STEPS))
    fits["trained"] = Trained(variables)
    add("temperature", lambda: bq.recalibrate(fits["trained"], tuning))
    network = bq.Network(CNN(), variables)
    blank = bq.Network(CNN(), CNN().init(jax.random.key(1), train["x"][:1]), trained=False)
    ensemble = bq.DeepEnsemble(num_members=4, num_steps=NUM_STEPS, batch_size=BATCH_SIZE)
    plans = {
        "mc_dropout": (network, "mc_dropout"),
        "swag": (network, "swag"),
        "laplace, last layer": (bq.Network(CNN(), variables, layers="last"), "laplace"),
        "laplace": (network, "laplace"),
        "sghmc": (network, bq.SGHMC(num_chains=2, num_warmup=500, num_steps=2000, num_draws=15)),
        "deep_ensemble": (blank, ensemble),
    }
    for label, (model, method) in plans.items():
        add(label, lambda model=model, method=method: bq.fit(model, train, method, progress=False))
    return network, fits, pd.Series(costs)


def write(table, costs):
    """Replace the tables in the README, and draw the figure."""
    parts = []
    for test in ("clean", "noisy", "rotated"):
        rows = table.xs(test, level="test")
        shown = pd.DataFrame(
            {
                heading: [f"{a:.3f} ± {b:.3f}" for a, b in rows[[name, f"{name}_se"]].to_numpy()]
                for name, heading in COLUMNS.items()
            },
            rows.index.rename("Method"),
        )
        parts += [f"### {test.capitalize()}", shown.to_markdown()]
    digits = table.xs("digits", level="test")
    last = {
        "Verdict": digits["verdict"],
        "CPU seconds": costs.map("{:.0f}".format),
        "AUROC, epistemic": digits["ood_auroc"].map("{:.3f}".format).replace("nan", ""),
        "AUROC, total": digits["ood_auroc_total"].map("{:.3f}".format),
    }
    shown = pd.DataFrame(last).loc[costs.index].rename_axis("Method")
    parts += ["### Cost, and telling digits from clothes", shown.to_markdown(disable_numparse=True)]
    parts += [f"The whole run's peak memory was {peak_mb() / 1000:.1f} GB."]
    readme = FOLDER / "README.md"
    opening = readme.read_text("utf-8").partition("## Results")[0]
    readme.write_text(opening + "\n\n".join(["## Results", *parts]) + "\n", "utf-8")

    figure, axes = plt.subplots(1, 3, figsize=(9, 3), sharey=True, layout="constrained")
    for panel, test in zip(axes, ("clean", "noisy", "rotated"), strict=True):
        rows = table.xs(test, level="test")[::-1]
        panel.errorbar(rows["nll"], rows.index, xerr=rows["nll_se"], fmt="o")
        panel.set(title=test.capitalize(), xlabel="Test NLL (lower is better)")
        panel.grid(axis="y", alpha=0.3)
    figure.savefig(FOLDER / "nll.png", dpi=110)


def main():
    warnings.simplefilter("ignore", bq.InferenceWarning)  # The table gives each verdict.
    train, (tuning, calibration, tests) = read_images("train"), held_out_sets()
    network, fits, costs = fit_all(train, tuning)
    result = bq.compare(
        network, train, tests, fits, reference=None, calibration_data=calibration, level=LEVEL
    )
    result.table.to_csv(FOLDER / "summary.csv", float_format="%.5g")
    write(result.table, costs)


if __name__ == "__main__":
    main()
