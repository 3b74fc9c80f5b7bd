"""Training a CNN on Fashion-MNIST, against a jitted Optax loop with the same batches of 128."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from benchmarks.harness import measure, timed

FEW, MANY = 80, 680
NUM_MEMBERS = 2
CHAIN_DRAWS = 4


def run() -> Iterator[dict]:
    for contestant in ("optax", "map", "deep_ensemble", "sghmc"):
        yield {"work": "step", "contestant": contestant, **measure(step_time, contestant)}
    own = measure(default_map)
    yield {"work": "fit", "contestant": "map", **own}
    # The peer is told, with hindsight, the shortest schedule that does as well.
    for num_steps in (1500, 2200, 3300, 5000, 7500):
        peer = measure(optax_fit, num_steps)
        yield {"work": "fit", "contestant": "optax", "num_steps": num_steps, **peer}
        if peer["nll"] <= own["nll"]:
            break


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    steps = table[table["work"] == "step"].set_index("contestant")[["cpu_seconds"]]
    ratios = (steps / steps.loc["optax"]).add_prefix("against Optax, ")
    yield (1000 * steps).set_axis(["CPU ms a step"], axis=1).join(ratios)
    fits = table[table["work"] == "fit"].groupby("contestant").last()
    ratio = (fits["cpu_seconds"] / fits["cpu_seconds"]["optax"]).rename("against Optax")
    yield fits[["nll", "accuracy", "cpu_seconds", "peak_mb"]].join(ratio)


def _untrained():
    import jax

    import bayesuq as bq
    from benchmarks.fashion import CNN

    variables = jax.jit(CNN().init)(jax.random.key(0), np.zeros((1, 28, 28, 1), np.uint8))
    return bq.Network(CNN(), variables, trained=False)


def step_time(contestant: str) -> dict:
    """One member's step, from the difference between a long run and a short one."""
    import warnings

    import bayesuq as bq
    from benchmarks.fashion import BATCH_SIZE, CNN, read_images, train_network

    warnings.simplefilter("ignore", bq.InferenceWarning)
    data, network = read_images("train"), _untrained()
    count = 1 if contestant in ("optax", "map") else NUM_MEMBERS
    methods: dict[str, Callable] = {
        "map": bq.MAP,
        "deep_ensemble": lambda **settings: bq.DeepEnsemble(num_members=count, **settings),
        "sghmc": lambda **settings: bq.SGHMC(
            num_chains=count, num_warmup=10, num_draws=CHAIN_DRAWS, **settings
        ),
    }
    if contestant == "sghmc":
        network = bq.Network(CNN(), train_network(data, 0, 200))
    found = []
    for num_steps in (FEW, FEW, MANY):
        with timed() as times:
            if contestant == "optax":
                train_network(data, 0, num_steps)
            else:
                method = methods[contestant](num_steps=num_steps, batch_size=BATCH_SIZE)
                bq.fit(network, data, method, progress=False)
        found.append(times)
    return {name: (found[2][name] - found[1][name]) / (MANY - FEW) / count for name in found[0]}


def _scores(probs: np.ndarray, labels: np.ndarray) -> dict:
    nll = -np.log(probs[np.arange(len(labels)), labels]).mean()
    return {"nll": float(nll), "accuracy": float(np.mean(probs.argmax(axis=1) == labels))}


def default_map() -> dict:
    import bayesuq as bq
    from benchmarks.fashion import read_images

    data, test = read_images("train"), read_images("t10k")
    with timed() as times:
        posterior = bq.fit(_untrained(), data, "map", progress=False)
    return times | _scores(posterior.predict(test).probs, test["y"])


def optax_fit(num_steps: int) -> dict:
    import jax

    from benchmarks.fashion import CNN, read_images, train_network

    data, test = read_images("train"), read_images("t10k")
    with timed() as times:
        variables = train_network(data, 0, num_steps)
    return times | _scores(np.asarray(jax.nn.softmax(CNN().apply(variables, test["x"]))), test["y"])
