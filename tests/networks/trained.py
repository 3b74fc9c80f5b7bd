"""One small CNN with BatchNorm and dropout in each library, trained without bayesuq."""

from functools import cache

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

_digits = load_digits()
_order = np.random.default_rng(0).permutation(len(_digits.target))
IMAGES, LABELS = _digits.images[_order, ..., None].astype(np.uint8), _digits.target[_order]
TRAIN = {"x": IMAGES[:1200], "y": LABELS[:1200]}
TEST = {"x": IMAGES[1200:], "y": LABELS[1200:]}
_BATCHES = np.random.default_rng(1).integers(1200, size=(400, 64))
_ADAM = optax.adamw(optax.cosine_decay_schedule(0.02, len(_BATCHES)), weight_decay=0.01)


class LinenCNN(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Conv(4, (3, 3), padding="VALID")(x / 16)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        x = nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(10)(x)


class EquinoxCNN(eqx.Module):
    head: eqx.nn.Linear
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm
    drop: eqx.nn.Dropout

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.conv = eqx.nn.Conv2d(1, 4, 3, key=first)
        self.norm = eqx.nn.BatchNorm(4, "batch", momentum=0.9, mode="batch")
        self.drop, self.head = eqx.nn.Dropout(0.2), eqx.nn.Linear(144, 10, key=second)

    def __call__(self, x, state, *, key=None):
        x, state = self.norm(self.conv(jnp.moveaxis(x / 16, -1, 0)), state)
        return self.head(self.drop(jax.nn.relu(x).ravel(), key=key)), state


def _train(apply, weights, state):
    """`apply(weights, state, x, key)` gives logits and the next state."""

    def step(carry, rows):
        weights, state, moments = carry

        def loss(weights):
            logits, after = apply(
                weights, state, jnp.asarray(IMAGES)[rows], jax.random.key(rows[0])
            )
            labels = jnp.asarray(LABELS)[rows]
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), after

        gradient, state = jax.grad(loss, has_aux=True)(weights)
        updates, moments = _ADAM.update(gradient, moments, weights)
        return (optax.apply_updates(weights, updates), state, moments), None

    return jax.lax.scan(step, (weights, state, _ADAM.init(weights)), _BATCHES)[0][:2]


@cache
def linen():
    """The arguments of `bq.Network`, and the library's own logits for the test rows."""
    module = LinenCNN()
    state = module.init(jax.random.key(0), IMAGES[:1])

    def apply(params, state, x, key):
        variables = {"params": params, **state}
        return module.apply(variables, x, True, rngs={"dropout": key}, mutable="batch_stats")

    params, state = _train(apply, state.pop("params"), state)
    variables = {"params": params, **state}
    return (module, variables), np.asarray(module.apply(variables, TEST["x"]))


@cache
def flax_nnx():
    # NNX leans on JAX's private names, so its latest release does not always import.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class NNXCNN(nnx.Module):
        def __init__(self, rngs):
            self.conv = nnx.Conv(1, 4, (3, 3), padding="VALID", rngs=rngs)
            self.norm = nnx.BatchNorm(4, momentum=0.9, rngs=rngs)
            self.drop = nnx.Dropout(0.2, rngs=rngs)
            self.head = nnx.Linear(144, 10, rngs=rngs)

        def __call__(self, x):
            return self.head(self.drop(nnx.relu(self.norm(self.conv(x / 16))).reshape(len(x), -1)))

    graph, params, state = nnx.split(NNXCNN(nnx.Rngs(0)), nnx.Param, ...)

    def apply(params, state, x, key):
        module = nnx.merge(graph, params, state, copy=True)
        return module(x), nnx.split(module, nnx.Param, ...)[2]

    module = nnx.merge(graph, *_train(apply, params, state))
    predicting = nnx.clone(module)
    predicting.eval()
    return (module,), np.asarray(predicting(TEST["x"]))


@cache
def equinox():
    module, state = eqx.nn.make_with_state(EquinoxCNN)(jax.random.key(0))
    weights, rest = eqx.partition(module, eqx.is_inexact_array)

    def run(module, state, x, key):
        def one(row, key):
            return module(row, state, key=key)

        keys = jax.random.split(key, len(x))
        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(x, keys)

    weights, state = _train(lambda w, *others: run(eqx.combine(w, rest), *others), weights, state)
    module = eqx.combine(weights, rest)
    logits = run(eqx.nn.inference_mode(module), state, TEST["x"], jax.random.key(0))[0]
    return (module, state), np.asarray(logits)


def nll(probs):
    return -np.log(probs[np.arange(len(probs)), TEST["y"]]).mean()
