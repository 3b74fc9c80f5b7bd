"""Coverage over many fresh splits, held to four standard errors."""

import numpy as np
import pytest
from scipy.special import softmax

import bayesuq as bq

SPLITS = 400
# With 29 calibration rows the theory is sharp: 27 / 30 at level 0.88.
ROWS, LEVEL, EXACT = 29, 0.88, 0.9


def numbers(rng, rows, good, shape=()):
    x = rng.uniform(0.2, 3, (rows, *shape))
    y = x**2 + x * rng.normal(size=x.shape)
    return {"y": y, "mean": x**2, "std": x} if good else {"y": y, "mean": -x, "std": 0.05 / x}


def vectors(rng, rows, good):
    return numbers(rng, rows, good, shape=(3,))


def counts(rng, rows, good):
    rate = rng.uniform(1, 20, rows)
    return {"y": rng.poisson(rate), "mean": rate if good else rate / 3, "std": rate**0.5}


def labels(rng, rows, good):
    logits = 1.5 * rng.normal(size=(rows, 4)) + [1, 0, 0, -1]
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return {"y": y, "probs": softmax(logits if good else 3 * logits[:, [1, 0, 2, 3]], axis=1)}


def over_splits(trial):
    rng = np.random.default_rng(0)
    results = np.array([trial(rng) for _ in range(SPLITS)])
    print("coverage", results.mean(axis=0).round(3))
    return results.mean(axis=0), 4 * results.std(axis=0) / SPLITS**0.5


@pytest.mark.parametrize("good", [True, False])
@pytest.mark.parametrize(
    ("make", "score", "is_exact"),
    [
        *[(numbers, score, True) for score in ("auto", "absolute", "scaled", "cqr")],
        (vectors, "auto", True),
        (counts, "auto", False),
        (counts, "cqr", False),
        *[(labels, score, True) for score in ("lac", "aps", "raps")],
        (labels, "aps_classic", False),
    ],
)
def test_every_score_covers_as_the_theory_says(given, make, score, is_exact, good):
    def trial(rng):
        conformal, test = bq.conformalize(given, make(rng, ROWS, good), score), make(rng, 100, good)
        return conformal.region(test, LEVEL).contains(test["y"]).mean()

    coverage, error = over_splits(trial)
    assert coverage > EXACT - error
    assert coverage < EXACT + error or not is_exact


def test_rows_predicted_one_at_a_time_are_randomised_afresh(given):
    rng = np.random.default_rng(0)
    conformal = bq.conformalize(given, labels(rng, 5000, True), "aps")
    rows = [labels(rng, 1, True) for _ in range(2000)]
    coverage = np.mean([conformal.region(row, 0.5).contains(row["y"]) for row in rows])
    assert coverage == pytest.approx(0.5, abs=4 * 0.5 * (1 / 5000 + 1 / 2000) ** 0.5)


@pytest.mark.filterwarnings("ignore:The calibration scores")  # the rows are sorted by group
def test_each_group_is_covered_where_plain_conformal_misses_one(given):
    def trial(rng):
        group = np.repeat([0, 1], [3 * ROWS + 2, ROWS])
        old, new = ({"y": (1 + 4 * group) * rng.normal(size=len(group)), "g": group} for _ in "ab")
        regions = [bq.conformalize(given, old, groups=g).region(new, 0.9) for g in ("g", None)]
        return [r.contains(new["y"])[group == g].mean() for r in regions for g in (0, 1)]

    coverage, error = over_splits(trial)
    assert (abs(coverage - 0.9) < error)[:2].all()
    assert coverage[3] < 0.7


def test_each_class_is_covered_where_plain_conformal_misses_one(given):
    def trial(rng):
        old, new = labels(rng, 600, False), labels(rng, 300, False)
        regions = [
            bq.conformalize(given, old, by_class=by).region(new, 0.8) for by in (True, False)
        ]
        return [r.contains(new["y"])[new["y"] == k].mean() for r in regions for k in range(4)]

    coverage, error = over_splits(trial)
    assert ((coverage > 0.8 - error) & (coverage < 0.82 + error))[:4].all()
    assert coverage[4:].min() < 0.77


@pytest.mark.filterwarnings("ignore:.*weigh too much")
def test_weights_restore_coverage_under_a_known_shift(given):
    def rows(rng, count, centre):
        x = rng.normal(centre, 1, count)
        return {"y": np.exp(x) * rng.normal(size=count), "ratio": np.exp(x)}

    def trial(rng):
        old, new = rows(rng, 1000, 0), rows(rng, 200, 1)
        regions = [bq.conformalize(given, old, weights=w).region(new) for w in ("ratio", None)]
        return [region.contains(new["y"]).mean() for region in regions]

    (weighted, plain), error = over_splits(trial)
    assert 0.9 - error[0] < weighted < 0.91 + error[0]
    assert plain < 0.75
