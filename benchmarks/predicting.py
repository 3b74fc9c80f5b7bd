"""CPU time and peak memory of large predictions: `python -m benchmarks.predicting [rows]`."""

import resource
import sys
import time
from types import SimpleNamespace

import numpy as np
import numpyro
import numpyro.distributions as dist

import bayesuq as bq


def model(x, y=None):
    w = numpyro.sample("w", dist.Normal().expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ w, numpyro.sample("noise", dist.HalfNormal())), obs=y)


def timed(label, function):
    started = time.process_time()
    result = function()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes
    print(f"{label}: {time.process_time() - started:.1f} CPU s, peak {peak:.2f} GB", flush=True)
    return result


def main(rows: int) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows + 200, 5))
    y = x.sum(axis=1) + rng.normal(size=len(x))
    posterior = bq.fit(model, {"x": x[:200], "y": y[:200]}, bq.Laplace(num_draws=1000))
    predictive = timed("predict", lambda: posterior.predict({"x": x[200:]}))
    timed("mean and std", lambda: predictive.std)
    timed("log_prob", lambda: predictive.log_prob(y[200:]))
    timed("region", predictive.region)

    labels = {"probs": rng.dirichlet(np.ones(100), 100_000), "y": rng.integers(100, size=100_000)}
    given = SimpleNamespace(
        predict=lambda data: SimpleNamespace(kind="categorical", probs=data["probs"]),
        observed=lambda data: data["y"],
    )
    for score in ("lac", "aps"):
        timed(score, lambda score=score: bq.conformalize(given, labels, score).region(labels))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
