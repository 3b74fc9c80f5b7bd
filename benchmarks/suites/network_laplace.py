"""Gauss-Newton Laplace on given weights, with linearised predictions, against laplace-torch.

torch is no dependency of bayesuq: run this in an environment that also has laplace-torch.
"""

import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import measure, timed

WIDTHS = {"regression": (8, 30, 30, 1), "classification": (64, 20, 10), "large": (64, 280, 280, 10)}
STRUCTURES = {"full": "full", "diagonal": "diag", "kronecker": "kron"}
TRAINING_ROWS, TEST_ROWS, NOISE, NUM_DRAWS = 1000, 500, 0.2, 500
# About three times the Monte Carlo error of 500 draws, in a log sd and in total variation.
TOLERANCE = 0.08


def run() -> Iterator[dict]:
    if find_spec("laplace") is None:
        print("network_laplace is skipped: it needs laplace-torch installed beside bayesuq.")
        return
    with tempfile.TemporaryDirectory() as folder:
        measure(train, folder)
        for task in WIDTHS:
            exact = None
            for structure in ["kronecker"] if task == "large" else STRUCTURES:
                peer = measure(theirs, folder, task, structure)
                own = measure(ours, folder, task, structure)
                if structure == "full":
                    exact = peer.get("prediction")
                # At 100,000 weights there is no full answer, so theirs stands in.
                _judge(task, structure, own, peer, exact or peer.get("prediction"))
                for name, row in (("laplace-torch", peer), ("bayesuq", own)):
                    row.pop("prediction", None)
                    yield {"task": task, "structure": structure, "contestant": name, **row}


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    table = table.set_index(["contestant", "task", "structure"])
    own, peer = table.loc["bayesuq"], table.loc["laplace-torch"]
    columns = {"right": own["right"]}
    for call in ("first", "repeat"):
        name = f"{call}_cpu_seconds"
        columns |= {f"{call}, s": own[name], f"theirs, {call}": peer[name]}
        columns[f"speed-up, {call}"] = (peer[name] / own[name]).where(own["right"].eq(True))
    yield pd.DataFrame(columns).reset_index().set_index("task")
    accuracy = {
        "log evidence minus theirs": own["log_evidence"] - peer["log_evidence"],
        "distance from full": own["from_full"],
        "theirs from full": peer["from_full"],
    }
    yield pd.DataFrame(accuracy).reset_index().set_index("task")


def _judge(task: str, structure: str, own: dict, peer: dict, exact: list | None) -> None:
    """The same answer; or, as the two Kronecker forms differ, one as near to the full answer."""
    own["right"] = False
    if exact is None or not ("prediction" in own and "prediction" in peer):
        return
    for row in (own, peer):
        row["from_full"] = _distance(task, row["prediction"], exact)
    if structure == "kronecker":
        own["right"] = own["from_full"] <= max(peer["from_full"] + TOLERANCE / 2, TOLERANCE)
    else:
        agrees = _distance(task, own["prediction"], peer["prediction"]) <= TOLERANCE
        own["right"] = agrees and abs(own["log_evidence"] - peer["log_evidence"]) < 1e-3


def _distance(task: str, first: list, second: list) -> float:
    """The mean over rows of the gap in log epistemic sd, or of the total variation."""
    if task == "regression":
        return float(np.abs(np.log(np.divide(first, second))).mean())
    return float(np.abs(np.subtract(first, second)).sum(axis=1).mean() / 2)


def _twice(job: Callable[[], tuple[float, np.ndarray]]) -> dict:
    row: dict = {}
    for call in ("first", "repeat"):
        with timed() as times:
            evidence, prediction = job()
        row |= {f"{call}_{name}": value for name, value in times.items()}
    return row | {"log_evidence": evidence, "prediction": prediction.tolist()}


def _network(task: str):
    import torch

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    layers = [(torch.nn.Linear(*pair), torch.nn.Tanh()) for pair in pairwise(WIDTHS[task])]
    return torch.nn.Sequential(*[module for layer in layers for module in layer][:-1])


def train(folder: str) -> dict:
    """Save each task's data, and weights that torch has trained under a standard normal prior."""
    import torch
    from sklearn.datasets import load_digits

    random, digits = np.random.default_rng(0), load_digits()
    inputs = random.normal(size=(TRAINING_ROWS + TEST_ROWS, WIDTHS["regression"][0]))
    signal = np.sin(inputs[:, :4]).sum(axis=1) + inputs[:, 4] * inputs[:, 5] / 2
    tasks = {
        "regression": (inputs, random.normal(signal, NOISE)),
        "classification": (digits.data / 16, digits.target),
        "large": (digits.data / 16, digits.target),
    }
    for task, (x, y) in tasks.items():
        network = _network(task)
        data = {"x": x[:TRAINING_ROWS], "y": y[:TRAINING_ROWS], "test": x[-TEST_ROWS:]}
        x, y = torch.tensor(data["x"]), torch.tensor(data["y"])
        optimiser = torch.optim.Adam(network.parameters(), 0.01, weight_decay=1.0)
        for _ in range(400):
            optimiser.zero_grad()
            if task == "regression":
                loss = ((network(x)[:, 0] - y) ** 2).sum() / (2 * NOISE**2)
            else:
                loss = torch.nn.functional.cross_entropy(network(x), y, reduction="sum")
            loss.backward()
            optimiser.step()
        weights = {name: value.numpy() for name, value in network.state_dict().items()}
        np.savez(Path(folder) / task, **data, **weights)
    return {}


def theirs(folder: str, task: str, structure: str) -> dict:
    import torch
    from laplace import Laplace
    from laplace.curvature import GGNInterface

    network = _network(task)
    saved = {k: torch.tensor(v) for k, v in np.load(Path(folder) / f"{task}.npz").items()}
    x, y, test = (saved.pop(name) for name in ("x", "y", "test"))
    network.load_state_dict(saved)
    is_regression = task == "regression"
    rows = torch.utils.data.TensorDataset(x, y[:, None] if is_regression else y)

    def job() -> tuple[float, np.ndarray]:
        noise, likelihood = (NOISE, task) if is_regression else (1.0, "classification")
        # The default back end builds the full matrix column by column, which is far slower.
        backend = GGNInterface if structure == "full" else None
        laplace = Laplace(
            network, likelihood, "all", STRUCTURES[structure], sigma_noise=noise, backend=backend
        )
        laplace.fit(torch.utils.data.DataLoader(rows, 128))
        parts = [
            laplace(batch)[1].ravel().sqrt()
            if is_regression
            else laplace(batch, link_approx="mc", n_samples=NUM_DRAWS)
            for batch in test.split(128)
        ]
        return laplace.log_marginal_likelihood().item(), torch.cat(parts).numpy()

    return _twice(job)


def ours(folder: str, task: str, structure: str) -> dict:
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    from bayesuq import Laplace, fit

    saved = dict(np.load(Path(folder) / f"{task}.npz"))
    x, y, test = (saved.pop(name) for name in ("x", "y", "test"))

    def model(x, y=None):
        sites = [
            numpyro.sample(name, dist.Normal().expand(value.shape).to_event())
            for name, value in saved.items()
        ]
        f = x @ sites[0].T + sites[1]
        for weights, bias in zip(sites[2::2], sites[3::2], strict=True):
            f = jnp.tanh(f) @ weights.T + bias
        outcome = (
            dist.Normal(f[:, 0], NOISE) if task == "regression" else dist.Categorical(logits=f)
        )
        numpyro.sample("obs", outcome, obs=y)

    def job() -> tuple[float, np.ndarray]:
        method = Laplace(at=saved, structure=structure, num_draws=NUM_DRAWS)
        posterior = fit(model, {"x": x, "y": y}, method)
        predictive = posterior.predict({"x": test})
        found = np.sqrt(predictive.epistemic_variance) if task == "regression" else predictive.probs
        return posterior.info["log_evidence"], found

    return _twice(job)
