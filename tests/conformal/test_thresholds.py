import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_digits
from sklearn.linear_model import LinearRegression, LogisticRegression

import bayesuq as bq
from bayesuq._conformal.ranks import conformal_rank

# Scores are given in order here.
pytestmark = pytest.mark.filterwarnings("ignore:The calibration scores trend")
ONE = {"y": np.zeros(1)}


def upto(n):
    return {"y": np.arange(1.0, n + 1)}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("n", "level", "expected"),
    [(99, 0.9, 90), (9, 0.9, 9), (24, 0.56, 14), (24, np.float32(0.56), 14), (9, 1 - 0.7, 3)],
)
def test_ranks_are_exact(given, n, level, expected, weighted):
    old, new = (np.full(n, 0.1), [0.1]) if weighted else (None, None)
    region = bq.conformalize(given, upto(n), "absolute", weights=old).region(
        ONE, level, weights=new
    )
    assert (region.lower[0], region.upper[0]) == (-expected, expected)


def test_every_whole_percentage_has_its_exact_rank():
    for rows in range(1, 200):
        for percent in range(1, 100):
            assert conformal_rank(rows, percent / 100) == math.ceil(
                Fraction(percent, 100) * (rows + 1)
            )


def test_too_few_rows_give_everything_and_say_how_many_are_needed(given):
    with pytest.warns(bq.InferenceWarning, match="at least 9 calibration rows") as caught:
        region = bq.conformalize(given, upto(8), "absolute").region(ONE, 0.9)
    assert caught[0].filename == __file__
    assert region.sizes[0] == np.inf
    assert region.contains([1e300])[0]


def test_intervals_agree_with_mapie(given):
    from mapie.regression import SplitConformalRegressor

    x, y = load_diabetes(return_X_y=True)
    line = LinearRegression().fit(x[:200], y[:200])
    ours = bq.conformalize(given, {"mean": line.predict(x[200:350]), "y": y[200:350]}, "absolute")
    for level in (0.5, 0.8, 0.95):
        theirs = SplitConformalRegressor(line, level).conformalize(x[200:350], y[200:350])
        region = ours.region({"mean": line.predict(x[350:]), "y": y[350:]}, level)
        bounds = theirs.predict_interval(x[350:])[1][..., 0]
        np.testing.assert_allclose(np.stack([region.lower, region.upper], 1), bounds)


@pytest.mark.parametrize("score", ["lac", "aps_classic"])
def test_label_sets_agree_with_mapie(given, score):
    from mapie.classification import SplitConformalClassifier

    x, y = load_digits(return_X_y=True)
    x = x / 70
    model = LogisticRegression().fit(x[:600], y[:600])
    held_out = slice(600, 1099)
    theirs = SplitConformalClassifier(model, 0.9, score[:3]).conformalize(x[held_out], y[held_out])
    if score == "aps_classic":
        # MAPIE randomises its calibration scores even for sets that are not, so undo that.
        inner = theirs._mapie_classifier
        inner.conformity_scores_, _ = inner.conformity_score_function_.get_true_label_cumsum_proba(
            y[held_out], model.predict_proba(x[held_out]), model.classes_
        )
    ours = bq.conformalize(
        given, {"probs": model.predict_proba(x[held_out]), "y": y[held_out]}, score
    )
    mask = ours.region({"probs": model.predict_proba(x[1099:])}, 0.9).mask
    np.testing.assert_array_equal(mask, theirs.predict_set(x[1099:])[1][..., 0])


def test_cqr_follows_the_level(given):
    from scipy.special import ndtri

    rng = np.random.default_rng(0)
    std = rng.uniform(1, 3, 99)
    data = {"std": std, "y": 2 * std * rng.normal(size=99)}
    conformal = bq.conformalize(given, data, "cqr")
    for level in (0.5, 0.9):
        half = ndtri(0.5 + level / 2) * std
        margin = np.sort(abs(data["y"]) - half)[round(100 * level) - 1]
        np.testing.assert_allclose(conformal.region(data, level).upper, half + margin)


@pytest.mark.parametrize("score", ["auto", "absolute", "scaled", "cqr"])
def test_outcomes_that_tie_with_the_threshold_are_inside(given, score):
    rng = np.random.default_rng(0)
    for mean, std, y in rng.uniform(0.1, 9, (200, 3)):
        data = {"mean": np.full(9, mean), "std": np.full(9, std), "y": np.full(9, round(y, 1))}
        assert bq.conformalize(given, data, score).region(data).contains(data["y"]).all()


def test_ties_and_absent_classes(given):
    rng = np.random.default_rng(0)
    flat = {"probs": np.full((4000, 5), 0.2), "y": rng.integers(4, size=4000)}
    sets = bq.conformalize(given, flat, "aps").region(flat, 0.5)
    assert sets.mask.shape == (4000, 5)
    assert sets.sizes.mean() == pytest.approx(2, abs=0.13)
    with pytest.warns(bq.InferenceWarning, match="of class 4"):
        assert bq.conformalize(given, flat, by_class=True).region(flat).mask[:, 4].all()


def test_never_empty_changes_only_empty_sets(given):
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.full(4, 0.2), 500)
    data = {"probs": probs, "y": probs.argmax(axis=1)}
    plain = bq.conformalize(given, data, "aps").region(data, 0.7)
    filled = bq.conformalize(given, data, "aps", never_empty=True).region(data, 0.7)
    assert (plain.sizes == 0).any()
    np.testing.assert_array_equal(filled.mask, plain.mask | np.eye(4, dtype=bool)[data["y"]])


def test_masked_rows_are_left_out(given):
    y = np.ma.masked_greater(np.arange(1.0, 30), 9)
    assert bq.conformalize(given, {"y": y}, "absolute").region(ONE).upper[0] == 9


def test_groups_by_column_name_and_a_group_never_seen(given):
    table = pd.DataFrame({"y": np.r_[1:10, 11:20] * 1.0, "site": ["a"] * 9 + ["b"] * 9})
    conformal = bq.conformalize(given, table, "absolute", groups="site")
    with pytest.warns(bq.InferenceWarning, match="in group 'c'"):
        region = conformal.region(pd.DataFrame({"y": 0.0, "site": ["b", "c", "a"]}))
    assert region.upper.tolist() == [19, np.inf, 9]


def test_a_heavy_new_row_gets_an_infinite_interval(given):
    conformal = bq.conformalize(given, upto(4), "absolute", weights=[4, 3, 2, 1])
    with pytest.warns(bq.InferenceWarning, match="weigh too much"):
        region = conformal.region({"y": np.zeros(3)}, 0.6, weights=[1, 5, 7])
    assert region.upper.tolist() == [2, 3, np.inf]


@pytest.mark.parametrize(
    ("calibration", "prediction", "message"),
    [
        ({"score": "aps"}, {}, "not a score for a continuous target"),
        ({"score": 0.9}, {}, "settings object"),
        ({"by_class": True}, {}, "by_class"),
        ({"groups": [1, 2]}, {}, "one value per row"),
        ({"groups": [None] + ["a"] * 19}, {}, "missing in row 0"),
        ({"groups": "site"}, {}, "names no entry"),
        ({"groups": [1] * 20}, {}, "groups= must be given to both"),
        ({"weights": -np.ones(20)}, {}, "in row 0"),
        ({}, {"weights": [1.0]}, "weights= must be given to both"),
        ({}, {"level": 90}, "between 0 and 1"),
        ({}, {"level": np.nan}, "between 0 and 1"),
    ],
)
def test_bad_settings_are_refused(given, calibration, prediction, message):
    with pytest.raises(bq.DataError, match=message):
        bq.conformalize(given, upto(20), **calibration).region(ONE, **prediction)


def test_nan_never_becomes_a_score(given):
    with pytest.raises(bq.DataError, match="NaN in row 1"):
        bq.conformalize(given, {"y": np.array([1, np.nan])})
    with pytest.raises(bq.UnsupportedModelError, match="cqr"):
        bq.conformalize(given, {"y": np.ones(2), "std": np.array([1, np.inf])}, "scaled")
