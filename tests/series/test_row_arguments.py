"""Statistics of the rows and DataFrames inside a model, on new rows and after loading."""

import datetime
import decimal
import json
import uuid

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pyarrow
import pytest

import bayesuq as bq
from bayesuq._posterior.tables import joined_tables, split_tables
from tests.series.fixed import fixed

X = np.linspace(3, 10, 12) ** 1.3
Y, NEW = np.sin(X), np.array([40.0, 31, 50])


def line(feature):
    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        numpyro.sample("obs", dist.Normal(slope * feature(x), 1), obs=y)

    return model


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("feature", "expected"),
    [
        (lambda x: (x - x[0]) / (x[-1] - x[0]), (NEW - X[0]) / (X[-1] - X[0])),
        (lambda x: x - x[:5].mean(), NEW - X[:5].mean()),
        (lambda x: x - np.asarray(x)[0], NEW - X[0]),
    ],
)
def test_a_chosen_row_is_the_training_row(feature, expected, count):
    posterior = fixed(line(feature), {"x": X, "y": Y}, slope=1.0)
    np.testing.assert_allclose(posterior.predict({"x": NEW[:count]}).mean, expected[:count])


def test_a_last_row_that_numpy_picks_is_refused():
    posterior = fixed(line(lambda x: x - np.asarray(x)[-1]), {"x": X, "y": Y})
    with pytest.raises(bq.UnsupportedModelError, match=r"jax\.numpy"):
        posterior.predict({"x": NEW})


@pytest.mark.slow
def test_a_series_counts_time_from_its_first_training_row():
    def model(x, y):
        slope = numpyro.sample("slope", dist.Normal(0, 1))
        numpyro.sample("obs", dist.Normal(y[:-1] + slope * (x - x[0])[1:], 1e-6), obs=y[1:])

    forecast = fixed(model, {"x": X, "y": Y}, slope=1.0).forecast({"x": NEW})
    np.testing.assert_allclose(forecast.mean, Y[-1] + np.cumsum(NEW - X[0]))


def by_column(table):
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    numpyro.sample("obs", dist.Normal(slope * table["x"].to_numpy(), 1), obs=table["y"].to_numpy())


@pytest.mark.parametrize(
    "extra",
    [
        {
            "note": "text",
            "day": datetime.date(2020, 1, 1),
            "link": [np.tanh] * 12,
            "tags": [[1], [2, 3]] * 6,
        },
        pytest.param({}, marks=pytest.mark.slow),
    ],
)
def test_a_table_read_by_column_predicts_after_loading(extra, tmp_path):
    train = pd.DataFrame({"x": X, "y": Y, **extra}, pd.date_range("2020", periods=len(X)))
    bq.fit(by_column, {"table": train}, "map").save(tmp_path / "fit.nc")
    posterior, new = bq.load(tmp_path / "fit.nc", by_column), {"table": pd.DataFrame({"x": NEW})}
    for predictive in (posterior.predict(new), posterior.forecast(new)):
        np.testing.assert_allclose(predictive.mean, NEW * (X @ Y) / (X @ X + 1), rtol=1e-5)


def test_a_saved_table_keeps_its_types():
    days = pd.to_datetime(["2020-03-01", None, "2020-07-01"])
    columns = {
        "small": np.array([1, 2, 3], np.uint8),
        "flag": [True, False, True],
        7: [0.5, np.nan, np.inf],
        "nullable": pd.array([1, None, 2**60 + 1], "Int64"),
        "text": ["a", None, "c"],
        "kind": pd.Categorical(["v", None, "u"], ["v", "w", "u"], ordered=True),
        "band": pd.cut([1, 5, 9], 2),
        "day": days,
        "local": days.tz_localize("Europe/Paris"),
        "month": days.to_period("M"),
        "wait": days - days[0],
        "date": [datetime.date(2020, 3, 1), None, datetime.date(1999, 1, 2)],
        "clock": [datetime.time(9, 30), datetime.datetime(2020, 3, 1, 4), datetime.timedelta(1, 2)],
        "price": [decimal.Decimal("1.10"), None, decimal.Decimal(2)],
        "key": [uuid.UUID(int=7), b"\0a", 1j],
        "nested": [[1, ("a", None)], {"b": datetime.date(2020, 3, 1)}, np.ones(2)],
    }
    table = pd.DataFrame(columns)
    tables = {"flat": table.set_index("day"), "nested": table.set_index(["small", "date"])}
    arrays, record = split_tables(tables)
    found = joined_tables(arrays, json.loads(json.dumps(record)))
    assert found.keys() == tables.keys()
    for name, expected in tables.items():
        pd.testing.assert_frame_equal(found[name], expected)


def test_a_column_whose_type_has_no_name_keeps_its_values():
    zone = datetime.timezone(datetime.timedelta(hours=2), "Ours")
    table = pd.DataFrame({"at": pd.date_range("2020", periods=2, tz=zone)})
    table["lists"] = pd.array([[1], [2, 3]], pd.ArrowDtype(pyarrow.list_(pyarrow.int64())))
    found = joined_tables(*split_tables({"table": table}))["table"]
    assert [found[name].tolist() for name in table] == [table["at"].tolist(), [[1], [2, 3]]]
