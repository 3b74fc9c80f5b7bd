"""`auto` on simulated copies of the mixed models, at one size and at ten times that."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import spatial

from benchmarks import mixed, samplers
from benchmarks.harness import measure, peak_mb, timed

CAP_SECONDS = 900


def _slopes(random, groups):
    subject, x = np.arange(10 * groups) // 10, np.tile(np.vander(range(10), 2, True), (groups, 1))
    pairs = random.normal([250, 10], [25, 6], (groups, 2))
    y = random.normal((pairs[subject] * x).sum(axis=1), 25)
    return mixed.sleepstudy, {"x": x * 1.0, "subject": subject, "y": y, "subjects": groups}


def _crossed(random, persons):
    sizes, count = {"person": persons, "item": persons // 3}, 25 * persons
    groups = {name: random.integers(size, size=count) for name, size in sizes.items()}
    x = np.vander(random.integers(2, size=count), 2, True) * 1.0
    mean = x @ [3, 0.1] + sum(random.normal(0, 0.4, sizes[n])[g] for n, g in groups.items())
    return mixed.insteval, {"x": x, "groups": groups, "sizes": sizes, "y": random.normal(mean)}


def _map(random, areas):
    triangles = spatial.Delaunay(random.random((areas, 2))).simplices
    adjacency = np.zeros((areas, areas))
    adjacency[triangles, np.roll(triangles, 1, axis=1)] = 1
    adjacency = np.maximum(adjacency, adjacency.T)
    precision = (np.diag(adjacency.sum(axis=1)) - 0.8 * adjacency) / 0.6**2
    field = np.linalg.solve(np.linalg.cholesky(precision).T, random.normal(size=areas))
    x, expected = np.vander(random.random(areas), 2, True), random.gamma(2, 4, areas)
    y = random.poisson(expected * np.exp(x @ [-0.5, 1] + random.normal(field, 0.2)))
    return mixed.sids, {"x": x, "expected": expected, "adjacency": adjacency, "y": y}


def _series(random, steps):
    level = 340 + np.cumsum(random.normal(np.cumsum(random.normal(0, 0.005, steps)), 0.2))
    return mixed.trend, {"y": random.normal(level + 3 * np.sin(np.arange(steps) * np.pi / 6), 0.2)}


# How to simulate each, and its smaller size.
CASES = {
    "groups with slopes": (_slopes, 100),
    "crossed groups": (_crossed, 300),
    "areas": (_map, 100),
    "steps": (_series, 240),
}


def simulated(case: str, size: int) -> tuple:
    return CASES[case][0](np.random.default_rng(0), size)


def fit(case: str, size: int) -> dict:
    samplers.prepare("bayesuq")
    import bayesuq as bq

    model, data = simulated(case, size)
    before = peak_mb()
    with timed() as times:
        posterior = bq.fit(model, data, "auto", progress=False)
    return {"verdict": posterior.diagnostics.verdict, "added_mb": peak_mb() - before, **times}


def run() -> Iterator[dict]:
    for case, (_, size) in CASES.items():
        for each in (size, 10 * size):
            yield {"case": case, "size": each, **measure(fit, case, each, cap=CAP_SECONDS)}


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    yield table.set_index("case")[["size", "verdict", "cpu_seconds", "added_mb"]]
    costs = table[table["verdict"] == "ok"].groupby("case", sort=False)[["cpu_seconds", "added_mb"]]
    yield (costs.last() / costs.first())[costs.size() == 2].rename_axis("ten times the size")
