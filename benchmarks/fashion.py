"""Fashion-MNIST (Xiao et al. 2017), a small CNN, and a plain Optax loop that trains it."""

import gzip
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
BATCH_SIZE = 128


def read_images(part: str) -> dict[str, np.ndarray]:
    """The `train` or `t10k` images, (rows, 28, 28, 1) of uint8, and their labels."""
    images = gzip.decompress((FOLDER / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FOLDER / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return {
        "x": np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1),
        "y": np.frombuffer(labels, np.uint8, offset=8).astype(np.int32),
    }


class CNN(nn.Module):
    """Two strided convolutions with BatchNorm, then two dense layers with dropout."""

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        hidden = images.astype("float32") / 255
        for channels, side in [(16, 4), (32, 3)]:
            hidden = nn.Conv(channels, (side, side), strides=2, use_bias=False)(hidden)
            hidden = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(hidden))
        hidden = nn.Dropout(0.25, deterministic=not train)(hidden.reshape(len(hidden), -1))
        hidden = nn.relu(nn.Dense(96)(hidden))
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(hidden))


def train_network(data: dict[str, np.ndarray], seed: int, num_steps: int = 7500) -> dict:
    """The weights and BatchNorm statistics after AdamW with a one-cycle schedule."""
    optimiser = optax.adamw(optax.cosine_onecycle_schedule(num_steps, 5e-3), weight_decay=0.1)

    def loss(weights, statistics, key, x, y):
        logits, statistics = CNN().apply(
            {"params": weights, **statistics}, x, True, rngs={"dropout": key}, mutable="batch_stats"
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), statistics

    @jax.jit
    def step(weights, statistics, state, key, x, y):
        key, dropout_key = jax.random.split(key)
        gradient, statistics = jax.grad(loss, has_aux=True)(weights, statistics, dropout_key, x, y)
        update, state = optimiser.update(gradient, state, weights)
        return optax.apply_updates(weights, update), statistics, state, key

    initial_key, key = jax.random.split(jax.random.key(seed))
    statistics = jax.jit(CNN().init)(initial_key, data["x"][:1])
    weights = statistics.pop("params")
    carried = weights, statistics, jax.jit(optimiser.init)(weights), key
    random, count = np.random.default_rng(seed), len(data["y"])
    epochs = [random.permutation(count) for _ in range(-(-num_steps * BATCH_SIZE // count))]
    for rows in np.resize(epochs, (num_steps, BATCH_SIZE)):
        carried = step(*carried, data["x"][rows], data["y"][rows])
    return jax.device_get({"params": carried[0], **carried[1]})
