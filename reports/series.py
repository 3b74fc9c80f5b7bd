"""Write the tables and figures of reports/series: `python -m reports.series`."""

import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import stats
from statsmodels.datasets import co2, nile
from statsmodels.tsa.statespace.structural import UnobservedComponents

import bayesuq as bq

FOLDER = Path(__file__).with_suffix("")
LEVEL = 0.9
NILE_ORIGINS = {"start": 20, "horizon": 5, "every": 2}
CO2_ORIGINS = {"start": 180, "horizon": 12, "every": 7}  # Seven, so that every month takes a turn.


def constant(y):
    mean = numpyro.sample("mean", dist.Normal(1000, 300))
    numpyro.sample("obs", dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal(200))), obs=y)


def local_level(y):
    """A random walk seen through noise. A Kalman filter integrates the walk out."""
    step = numpyro.sample("step", dist.HalfNormal(50))
    noise = numpyro.sample("noise", dist.HalfNormal(200))

    def advance(state, value):
        mean, variance = state
        total = variance + noise**2
        gain = variance / total
        return (mean + gain * (value - mean), gain * noise**2 + step**2), (mean, total)

    means, variances = jax.lax.scan(advance, (1000.0, 300.0**2), y)[1]
    numpyro.sample("obs", dist.Normal(means, jnp.sqrt(variances)), obs=y)


def curve(year):
    """A quadratic trend and two harmonics of the year."""
    decade, angles = (year - 1980) / 10, 2 * jnp.pi * year[:, None] * jnp.array([1, 2])
    basis = jnp.column_stack([decade**0, decade, decade**2, jnp.sin(angles), jnp.cos(angles)])
    return basis @ numpyro.sample("weights", dist.Normal(0, 20).expand([7]))


def independent(year, y=None):
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    numpyro.sample("obs", dist.Normal(340 + curve(year), noise), obs=y)


def lagged(year, y):
    memory = numpyro.sample("memory", dist.Normal(0, 1))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    mean = 340 + curve(year[1:]) + memory * (y[:-1] - 340)
    numpyro.sample("obs", dist.Normal(mean, noise), obs=y[1:])


def monthly_co2():
    """From 1965, after which no month is missing."""
    y = co2.load_pandas().data["co2"]["1965":].resample("MS").mean().to_numpy()
    return pd.DataFrame({"year": 1965 + (np.arange(len(y)) + 0.5) / 12, "y": y})


def backtests(models, series, origins):
    return {
        model.__name__: bq.backtest(model, series, "nuts", **origins, level=LEVEL, progress=False)
        for model in models
    }


def by_model(results):
    tables = {}
    for name, result in results.items():
        verdicts = result.forecasts["verdict"].groupby("origin").first()
        tables[name] = result.table.assign(fits_ok=(verdicts == "ok").sum())
    return pd.concat(tables, names=["model"])


def draw_nile(results):
    figure, axes = plt.subplots(len(results), figsize=(8, 5.5), sharex=True, sharey=True)
    for ax, (name, result) in zip(axes, results.items(), strict=True):
        result.plot(ax=ax).set(title=name, xlabel="", ylabel="Flow (10⁸ m³)", xlim=(0, 100))
        ax.set_xticks(range(0, 100, 20), range(1871, 1971, 20))
    save(figure, "nile")


def maximum_likelihood(y):
    """statsmodels' local level on the same origins, which takes its estimates for the truth."""
    start, horizon, every = NILE_ORIGINS.values()
    rows = []
    for origin in range(start, len(y) - horizon + 1, every):
        with warnings.catch_warnings(action="ignore"):
            fit = UnobservedComponents(y[:origin], "llevel").fit(disp=False)
        forecast, outcome = fit.get_forecast(horizon), y[origin : origin + horizon]
        normal = stats.norm(forecast.predicted_mean, forecast.se_mean)
        low, high = normal.interval(LEVEL)
        rows.append([-normal.logpdf(outcome), (low <= outcome) & (outcome <= high), high - low])
    index = pd.MultiIndex.from_product([["statsmodels"], range(1, horizon + 1)])
    table = pd.DataFrame(np.mean(rows, axis=0).T, index, ["nll", "coverage", "region_size"])
    return table.assign(origins=len(rows))


def drift(series):
    """Three regions around one fit of 1965 to 1979, which is never refitted."""
    train, held_out, test = series[:180], series[180:240], series[240:]
    posterior = bq.fit(independent, train, "nuts", progress=False)
    tracker, online = bq.OnlineConformal(LEVEL), []
    for row in range(len(train), len(series)):
        month = series[row : row + 1]
        predictive = posterior.predict(month)
        region = tracker.region(predictive)
        online.append([region.lower[0], region.upper[0]])
        tracker.update(predictive, month["y"].to_numpy())
    predictive, y = posterior.predict(test), test["y"].to_numpy()
    credible = predictive.region(level=LEVEL)
    split = bq.conformalize(posterior, held_out).region(test, level=LEVEL)
    ends = {
        "credible": (credible.lower, credible.upper),
        "split conformal": (split.lower, split.upper),
        "online conformal": np.transpose(online[len(held_out) :]),
    }
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), sharey=True)
    table = {}
    for ax, (name, (low, high)) in zip(axes, ends.items(), strict=True):
        outside = np.maximum(low - y, y - high).clip(0)
        table[name] = {
            "coverage": np.mean(outside == 0),
            "region_size": np.mean(high - low),
            "interval_score": np.mean(high - low + 2 / (1 - LEVEL) * outside),
        }
        ax.fill_between(test["year"], low - predictive.mean, high - predictive.mean, alpha=0.35)
        ax.plot(test["year"], y - predictive.mean, ".", color="black", markersize=2)
        ax.set(title=name, xticks=[1985, 1990, 1995, 2000])
    axes[0].set_ylabel("CO2 minus the forecast (ppm)")
    save(figure, "drift")
    return pd.DataFrame(table).T.rename_axis("region")


def save(figure, name):
    figure.tight_layout()
    figure.savefig(FOLDER / f"{name}.png", dpi=100)


def write(name, table):
    table.to_csv(FOLDER / f"{name}.csv", float_format="%.4g")


if __name__ == "__main__":
    flow, gas = nile.load_pandas().data.rename(columns={"volume": "y"})[["y"]], monthly_co2()
    results = backtests([constant, local_level], flow, NILE_ORIGINS)
    draw_nile(results)
    table = pd.concat([by_model(results), maximum_likelihood(flow["y"].to_numpy())])
    write("nile", table.rename_axis(["model", "horizon"]))
    write("co2", by_model(backtests([independent, lagged], gas, CO2_ORIGINS)))
    write("drift", drift(gas))
