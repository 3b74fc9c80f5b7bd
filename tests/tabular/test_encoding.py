"""Encoding, splitting, the choice of likelihood, and a user's model's arguments."""

import json

import numpy as np
import pandas as pd
import pytest

from bayesuq._errors import DataError
from bayesuq._tabular.encoder import Encoder
from bayesuq._tabular.preparing import prepare, rebuild_model
from bayesuq._tabular.reading import read_table

random = np.random.default_rng(1)
SIZE = 200
X = random.normal(size=SIZE)
FRAME = pd.DataFrame(
    {
        "size": 1e6 + 1e3 * X,
        "county": random.choice(["Cook", "Lake", "Pine"], SIZE, p=[0.6, 0.3, 0.1]),
        "floor": random.integers(2, size=SIZE),
        "level": X + random.normal(size=SIZE),
    }
)


@pytest.fixture
def table_of(tmp_path):
    def read(frame):
        frame.to_csv(tmp_path / "table.csv", index=False)
        return read_table(str(tmp_path / "table.csv"), list(frame))

    return read


@pytest.fixture
def model_with(tmp_path):
    def write(arguments):
        (tmp_path / "own.py").write_text(f"def model({arguments}):\n    pass\n")
        return f"{tmp_path / 'own.py'}:model"

    return write


def encode(encoder, table):
    encoder = Encoder.from_json(json.loads(json.dumps(encoder.to_json(), allow_nan=False)))
    return encoder.encode(table, encoder.read(table), table.cells.index)


def test_held_out_rows_teach_nothing(table_of):
    split = {"test_fraction": 0.2, "calibration_fraction": 0.3}
    first = prepare(table_of(FRAME), "level", **split)
    assert [len(rows) for rows in first.rows.values()] == [100, 60, 40]
    assert sorted(np.concatenate(list(first.rows.values()))) == list(range(2, SIZE + 2))
    changed = FRAME.copy()
    changed.loc[first.rows["test"].union(first.rows["calibration"]) - 2, ["size", "level"]] *= 9
    second = prepare(table_of(changed), "level", **split)
    assert (second.encoder, second.model) == (first.encoder, first.model)
    np.testing.assert_allclose(first.parts["training"]["x"].mean(axis=0), 0, atol=1e-9)
    assert rebuild_model(json.loads(json.dumps(first.recipe)), None) == first.model


def test_one_reordered_row_encodes_as_in_training(table_of):
    prepared = prepare(table_of(FRAME), "level")
    row = FRAME.loc[[7], ["floor", "county", "size"]].rename(columns=str.upper).assign(other="x")
    row["COUNTY"] = row["COUNTY"].str.lower()
    x = encode(prepared.encoder, table_of(row))["x"]
    np.testing.assert_array_equal(x, prepared.parts["training"]["x"][[7]])


def test_new_file_faults_are_told(table_of):
    encoder = prepare(table_of(FRAME), "level").encoder
    table = table_of(FRAME[:1].assign(county="Polk", size=1.0))
    assert not encode(encoder, table)["x"][0, :2].any()
    assert "far outside" in table.notes[0]
    assert "'Polk'" in table.notes[1]
    with pytest.raises(DataError, match="no column 'floor'"):
        encode(encoder, table_of(FRAME.drop(columns="floor")))
    with pytest.raises(DataError, match=r"line 2.*'ground' is not a number"):
        encode(encoder, table_of(FRAME[:1].assign(floor="ground")))


@pytest.mark.parametrize(("missing", "shape"), [("drop", (SIZE - 4, 4)), ("fill", (SIZE - 1, 6))])
def test_missing_values_are_handled_aloud(missing, shape, table_of):
    frame = FRAME.copy()
    frame.loc[[0, 1], "size"] = frame.loc[2, "county"] = frame.loc[3, "level"] = np.nan
    table = table_of(frame)
    x = prepare(table, "level", missing=missing).parts["training"]["x"]
    assert x.shape == shape
    assert np.isfinite(x).all()
    assert len(table.notes) == 3


def test_every_class_is_seen_in_training(table_of):
    table = table_of(FRAME.assign(county=["Polk", *FRAME.county[1:]]))
    for seed in range(8):
        prepared = prepare(table, "county", test_fraction=0.6, seed=seed)
        assert prepared.encoder.target.labels == ["Cook", "Lake", "Pine", "Polk"]


TARGETS = {
    "prices": (np.round(np.exp(12 + 0.4 * X + 0.2 * random.normal(size=SIZE))), "normal"),
    "spending": (np.maximum(0, np.round(3 + 3 * X + random.normal(size=SIZE))) * 50, "normal"),
    "heights": (np.round(170 + 3 * X + 13 * random.normal(size=SIZE)), "normal"),
    "ratings": (np.round(6 + 0.6 * X + 0.6 * random.normal(size=SIZE)), "normal"),
    "rare events": (random.poisson(np.exp(-0.5 + 0.3 * X)), "poisson"),
    "events": (random.poisson(np.exp(1 + 0.5 * X)), "poisson"),
    "many events": (random.poisson(np.exp(6 + X)), "poisson"),
    "visits": (random.negative_binomial(1, 1 / (1 + np.exp(1.5 + 0.5 * X))), "negative-binomial"),
    "flags": (np.where(X > 0, 1, -1), "bernoulli"),
    "codes": (random.integers(1, 6, SIZE), "categorical"),
}


@pytest.mark.parametrize("name", TARGETS)
def test_likelihood_suits_the_target(name, table_of):
    y, likelihood = TARGETS[name]
    assert prepare(table_of(FRAME.assign(level=y)), "level").model.likelihood == likelihood


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("level", {"likelihood": "poisson"}, "line 2.*is no count"),
        ("county", {"likelihood": "normal"}, "--likelihood categorical"),
        ("county", {"likelihood": "bernoulli"}, "3 labels"),
        ("level", {"likelihood": "categorical"}, "too few rows"),
        ("level", {"ignore": ["size", "county", "floor"]}, "no column left"),
        ("level", {"ignore": ["level"]}, "both"),
        ("level", {"test_fraction": 0.995}, "left for training"),
        ("level", {"test_fraction": float("nan")}, "fractions"),
        ("level", {"model": "forest"}, "glm, mlp or file.py:function"),
    ],
)
def test_unusable_settings_are_refused(target, options, message, table_of):
    with pytest.raises(DataError, match=message):
        prepare(table_of(FRAME), target, **options)


def test_limits_name_the_alternative(table_of):
    rows = np.arange(2100)
    table = table_of(pd.DataFrame({"shop": [f"s{row % 1001}" for row in rows], "y": rows % 7.5}))
    with pytest.raises(DataError, match=r"1,001 categories; the limit is 1,000.*--ignore"):
        prepare(table, "y")
    with pytest.raises(DataError, match="1,001 classes"):
        prepare(table, "shop", ignore=["y"])


@pytest.mark.parametrize("count", ["J", "num_counties", "n_county"])
def test_arguments_take_columns_by_name(count, table_of, model_with):
    model = model_with(f"county_idx, floor, {count}, N, X, y=None, prior=2.0")
    prepared = prepare(table_of(FRAME), "level", model=model)
    data = prepared.parts["training"]
    assert set(data) == {"county_idx", "floor", count, "N", "X", "y"}
    assert (data[count], data["N"], data["X"].shape) == (3, SIZE, (SIZE, 1))
    np.testing.assert_array_equal(data["county_idx"], pd.Categorical(FRAME.county).codes)
    np.testing.assert_array_equal(data["floor"], FRAME.floor)
    np.testing.assert_allclose(data["y"], FRAME.level)
    new = encode(prepared.encoder, table_of(FRAME[:3].assign(county=["Polk", "Lake", "Polk"])))
    assert (new["county_idx"].tolist(), new[count], new["N"]) == ([3, 1, 3], 4, 3)


def test_numbered_groups_are_recoded_from_zero(table_of, model_with):
    frame = FRAME.assign(county=FRAME.county.map({"Cook": 2, "Lake": 10, "Pine": 11}))
    data = prepare(table_of(frame), "level", model=model_with("county, floor, J, level")).parts
    np.testing.assert_array_equal(data["training"]["county"], pd.Categorical(FRAME.county).codes)


def test_new_label_needs_a_model_that_counts_groups(table_of, model_with):
    encoder = prepare(table_of(FRAME), "level", model=model_with("county, y")).encoder
    with pytest.raises(DataError, match="'Polk' is none of the fitted labels"):
        encode(encoder, table_of(FRAME[:1].assign(county="Polk")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("age, y", "'age' matches no column"),
        ("size, floor", "takes the target"),
        ("size, J, y", "unclear which"),
        ("size,, y", "failed to load: SyntaxError"),
        ("size, y=undefined", r"NameError.*\(line 1\)"),
    ],
)
def test_unusable_model_is_refused(arguments, message, table_of, model_with):
    with pytest.raises(DataError, match=message):
        prepare(table_of(FRAME), "level", model=model_with(arguments))


def test_an_unseen_label_is_a_missing_value(table_of):
    encoder = prepare(table_of(FRAME), "level").encoder
    new = table_of(FRAME[:3].assign(county=["Cook", "Elm", "lake"]))
    columns, rows = encoder.read(new), new.cells.index
    with pytest.raises(DataError, match=r"line 3.*'Elm' is none of.*--missing drop"):
        encoder.known_rows(new, columns, rows, "refuse")
    assert list(encoder.known_rows(new, columns, rows, "drop")) == [2, 4]
    assert list(encoder.known_rows(new, columns, rows, "fill")) == [2, 3, 4]


@pytest.mark.parametrize(("first", "last"), [(1945, 1999), (1930, 1975), (1975, 2020)])
def test_two_digit_years_keep_their_order_or_are_refused(table_of, first, last):
    dates = pd.date_range(f"{first}-01-20", f"{last}-01-20", SIZE)
    table = table_of(FRAME[["level"]].assign(born=dates.strftime("%d/%m/%y")))
    if first < 1969:
        with pytest.raises(DataError, match="four digits"):
            prepare(table, "level")
    else:
        assert (np.diff(prepare(table, "level").parts["training"]["x"][:, 0]) > 0).all()


def test_a_series_whose_dates_are_out_of_order_is_refused(table_of, model_with):
    frame = FRAME.assign(day=pd.date_range("2020", periods=SIZE))
    model = model_with("level")
    for unsorted in (
        frame[::-1],
        pd.concat([frame, frame])[::-1],
        frame.sample(frac=1, random_state=0),
    ):
        with pytest.raises(DataError, match=r"'day'.*oldest to newest"):
            prepare(table_of(unsorted), "level", model=model, in_order=True)
    prepare(table_of(unsorted), "level", model=model, in_order=True, ignore=["day"])
    panel = prepare(table_of(pd.concat([frame, frame])), "level", model=model, in_order=True)
    np.testing.assert_allclose(panel.parts["training"]["level"], np.tile(FRAME["level"], 2))


def test_an_ordinal_outcome_needs_labels_that_show_their_rank(table_of, tmp_path):
    (tmp_path / "ordinal.py").write_text(
        "import numpy as np, numpyro, numpyro.distributions as dist\n"
        "def model(level, y=None):\n"
        "    slope = numpyro.sample('slope', dist.Normal())\n"
        "    numpyro.sample('obs', dist.OrderedLogistic(slope * level, np.arange(2.0)), obs=y)\n"
    )
    model, ranks = str(tmp_path / "ordinal.py"), np.arange(SIZE) % 3
    words, numbered = np.array([["low", "medium", "high"], ["1 low", "2 medium", "3 high"]])
    with pytest.raises(DataError, match="show no rank"):
        prepare(table_of(FRAME.assign(risk=words[ranks])), "risk", model=model)
    prepared = prepare(table_of(FRAME.assign(risk=numbered[ranks])), "risk", model=model)
    np.testing.assert_array_equal(prepared.parts["training"]["y"], ranks)


def test_calibration_rows_are_in_order_only_of_dates_that_later_rows_will_follow(table_of):
    plain = pd.DataFrame({"x": np.sin(range(400)), "y": np.linspace(0.5, 9.5, 400)})
    dated = plain.assign(day=pd.date_range("2020", periods=400)[::-1])
    for frame, test_fraction, trend in ((plain, 0, 0), (dated, 0.2, 0), (dated, 0, -1)):
        options = {"test_fraction": test_fraction, "calibration_fraction": 0.5}
        y = prepare(table_of(frame), "y", **options).parts["calibration"]["y"]
        # Among 200 shuffled rows, the correlation has a standard error of 0.07.
        assert np.corrcoef(y, range(200))[0, 1] == pytest.approx(trend, abs=0.25)
