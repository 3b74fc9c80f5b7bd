"""Fit, save, load and report with the installed package. Run it in an empty folder."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bayesuq as bq


def model(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 10))
    numpyro.sample("obs", dist.Normal(slope * x, 1), obs=y)


def command(line):
    subprocess.run([sys.executable, "-m", "bayesuq", *line.split()], check=True)


random = np.random.default_rng(0)
x = random.normal(size=60)
frame = pd.DataFrame({"x": x, "y": 2 * x + random.normal(size=60), "shop": ["a", "b", "c"] * 20})
exact = x @ frame["y"] / (x @ x + 0.01)

bq.fit(model, frame).save("fit.nc")
posterior = bq.load("fit.nc", model)
assert posterior.diagnostics.verdict == "ok"
np.testing.assert_allclose(posterior.predict({"x": [1.0]}).mean, exact, atol=0.03)

frame.to_excel("table.xlsx", index=False)
command("compare table.xlsx --target y --methods laplace --out comparison.html")
command("fit table.xlsx --target y --method laplace --out table.nc")
command("predict table.nc table.xlsx --out predictions.parquet")
assert "<svg" in Path("comparison.html").read_text(encoding="utf-8")
assert pd.read_parquet("predictions.parquet")["y_mean"].corr(frame["x"]) > 0.9
