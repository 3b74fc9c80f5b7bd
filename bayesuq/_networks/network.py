"""A trained network as a NumPyro model."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import mutable
from scipy.special import expit, softmax

from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._model.arguments import as_numbers, buffers_of, current_buffers, is_numbers, nest
from bayesuq._model.layers import Run, current_run, running
from bayesuq._model.treatment import Declaration, declaration_of
from bayesuq._networks.inputs import as_inputs, count_rows, rows_at
from bayesuq._networks.libraries import Arrays, read_module
from bayesuq._networks.outputs import gives_probabilities, last_weights
from bayesuq._predictive.predictive import Predictive, as_predictive

_LIKELIHOODS = ("categorical", "bernoulli", "normal")
_NOISE = "noise"
_NOISE_SPREAD = 2.0
_NUM_RESIDUALS = 1024
_NUM_TRIED = 8
_BATCH_SIZE = 256


class Network:
    """A Flax or Equinox network and its weights, as a NumPyro model: `model(x, y=None)`.

    `x` is (rows, ...), or a dict of such arrays, and `y` is (rows,), or (rows, outputs). Methods
    for networks start from the weights given. Each array of weights is a latent site with a normal
    prior, named by its path, such as `"Dense_0.kernel"`. Frozen weights and running statistics are
    data, saved with a fit. It is also a `Predictor`, of what those weights predict by themselves.

    Args:
        module: A Linen or NNX module that takes a batch, or an Equinox one that takes a row. An
            argument named `train`, `training`, `deterministic` or `inference` is set as needed.
        variables: Linen's variables or `TrainState`, or Equinox's `State` if it has one.
        likelihood: What the outputs are: `"categorical"` logits, (rows, classes); a `"bernoulli"`
            logit; or a `"normal"` mean, whose noise is learnt. Or a function from the outputs to
            a NumPyro distribution.
        prior_scale: The prior's standard deviation, for every weight. By default 1, or an array's
            root mean square if that is more; `laplace` then narrows it to suit each layer.
        layers: The layers, or single arrays, that are uncertain, by name; `"last"` is those that
            give the outputs. All others are frozen. By default all are uncertain.
        preprocess: A function of a batch of `x`, such as `lambda x: x / 255`.
        trained: `False` says that the weights are only initialised, so that methods train them
            from scratch, and each member of an ensemble from a start of its own.

    Examples:
        >>> import equinox as eqx, jax
        >>> module = eqx.nn.MLP(1, 1, 16, 1, key=jax.random.key(0))
        >>> network = bq.Network(module, likelihood="normal", trained=False)
        >>> fitted = bq.fit(network, {"x": train[["x"]], "y": train["y"]}, "map")
        >>> fitted.predict({"x": [[0.0], [1.0]]}).mean.round()
        array([1., 3.])
    """

    def __init__(
        self,
        module: Any,
        variables: Any = None,
        *,
        likelihood: Literal["categorical", "bernoulli", "normal"]
        | Callable[[Any], dist.Distribution] = "categorical",
        prior_scale: float | None = None,
        layers: str | Sequence[str] | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        trained: bool = True,
    ) -> None:
        if not (callable(likelihood) or likelihood in _LIKELIHOODS):
            raise DataError(
                f"likelihood must be one of {_LIKELIHOODS}, or a function; got {likelihood!r}."
            )
        if not (
            prior_scale is None or (isinstance(prior_scale, Real) and 0 < prior_scale < np.inf)
        ):
            raise DataError(f"prior_scale must be a positive number; got {prior_scale!r}.")
        if not (preprocess is None or callable(preprocess)):
            raise DataError(f"preprocess must be a function of x; got {preprocess!r}.")
        self._module, self._trained = read_module(module, variables), bool(trained)
        self._likelihood, self._preprocess = likelihood, preprocess
        self._prior_scale = None if prior_scale is None else float(prior_scale)
        self._layers = (layers,) if isinstance(layers, str) else layers and tuple(layers)
        self._name = type(module).__name__
        if layers is not None and not self._layers:
            raise DataError("layers must name at least one layer, or be None for all.")
        for layer in set(self._layers or ()) - {"last"}:
            if not any(_is_in(name, layer) for name in self._module.weights):
                known = list(dict.fromkeys(map(_layer_of, self._module.weights)))
                raise DataError(f"The network has no layer {layer!r}. Its layers: {known}.")

    def __repr__(self) -> str:
        size = sum(np.size(array) for array in self._module.weights.values())
        return f"Network({self._name}, {size:,} weights)"

    def __call__(self, x: Any, y: Any = None) -> None:
        held = current_buffers.get() or self._held()
        given = {name: jnp.asarray(held[name], float) for name in self._module.weights}
        # Trained weights that only lose units to dropout are the same in every draw.
        is_frozen = self._trained and (current_run.get() or Run()).mode == "dropout"
        uncertain = [] if is_frozen else self._uncertain(given, x)
        # As a module's parameters are in NumPyro, these are where training starts.
        numpyro.param("$params", {name: given[name] for name in uncertain})
        for name in uncertain:
            prior = dist.Normal(0.0, self._scale_for(given[name]))
            given[name] = numpyro.sample(name, prior.expand(given[name].shape).to_event())
        statistics = {name: jnp.asarray(held[name]) for name in self._module.statistics}
        if statistics and not is_frozen:
            mutable("$state", statistics)
        output, after = self._apply(given, statistics, x, numpyro.prng_key())
        statistics.update(after)
        if (
            self._likelihood in ("bernoulli", "normal")
            and np.shape(y)[1:] == (1,) == output.shape[1:]
        ):
            y = y[:, 0]
        likelihood = self._distribution(output, held, y)
        with numpyro.plate("rows", count_rows(x)):
            numpyro.sample("obs", likelihood.to_event(len(likelihood.batch_shape) - 1), obs=y)

    def predict(self, data: Any) -> Predictive:
        """What the weights given predict for `data["x"]`, with no spread in them.

        That is class probabilities, or for a regression only the mean, since a fit learns noise.
        """
        if not self._trained or callable(self._likelihood):
            raise UnsupportedModelError(
                "Only a trained network whose likelihood is given by name predicts by itself. Use "
                "bq.fit(network, train, 'map').predict."
            )
        x = as_inputs(_entry(data, "x"))
        if self._likelihood != "normal":
            self._require_logits(x)
        run, weights = jax.jit(self._predict), [*self._module.weights.values()]
        starts = range(0, count_rows(x), _BATCH_SIZE)
        parts = [run(weights, rows_at(x, slice(start, start + _BATCH_SIZE))) for start in starts]
        output = np.concatenate(parts).astype(float)
        if self._likelihood == "categorical":
            _require_classes(output)
            return as_predictive(SimpleNamespace(kind="categorical", probs=softmax(output, -1)))
        output = output.reshape(-1) if output.size == len(output) else output
        if self._likelihood == "normal":
            return as_predictive(SimpleNamespace(kind="continuous", mean=output))
        probs = np.stack([expit(-output), expit(output)], axis=-1)
        return as_predictive(SimpleNamespace(kind="categorical", probs=probs))

    def observed(self, data: Any) -> np.ndarray:
        """`data["y"]`, (rows, ...), masked where it is NaN."""
        y = as_numbers(_entry(data, "y"))
        if not (is_numbers(y) and y.ndim):
            raise DataError("y must be an array of numbers, with classes counted from 0.")
        y = y[:, 0] if y.shape[1:] == (1,) else y
        return np.ma.masked_invalid(y) if np.isnan(y).any() else y

    def _scale_for(self, weights: Any) -> Any:
        if self._prior_scale or not self._trained:
            return self._prior_scale or 1.0
        # A network that was trained on data in their own units may have weights of any size.
        return jnp.sqrt(jnp.maximum(jnp.mean(weights**2), 1.0))

    def _held(self) -> Arrays:
        arrays = self._module.weights | self._module.statistics
        # NumPy's own types, so that they follow the fit's precision and a file can hold them.
        plain = {
            name: np.asarray(array, float if jnp.issubdtype(array.dtype, jnp.floating) else None)
            for name, array in arrays.items()
        }
        return plain | {_NOISE: np.ones(())}

    def _apply(self, weights: Arrays, statistics: Arrays, x: Any, key: Any) -> tuple[Any, Arrays]:
        outer = current_run.get() or Run()
        run = Run(outer.mode or "predict")
        x = jax.tree.map(jnp.asarray, x)
        x = x if self._preprocess is None else self._preprocess(x)
        key = jax.random.key(0) if key is None else key
        with running(run):
            found = self._module.apply(weights, statistics, x, run.mode, key)
        for layer in (*self._module.layers, *run.layers.values()):
            outer.layers[layer.name] = layer._replace(trains=True)
        return found

    def _uncertain(self, weights: Arrays, x: Any) -> list[str]:
        layers = self._layers
        if layers and "last" in layers:
            layers = (*layers, *map(_layer_of, last_weights(self._predict, weights, x)))
        return [n for n in weights if not layers or any(_is_in(n, layer) for layer in layers)]

    def _predict(self, arrays: list[Any], x: Any) -> Any:
        with running(Run("predict")):
            weights = dict(zip(self._module.weights, arrays, strict=True))
            return self._apply(weights, self._module.statistics, x, None)[0]

    def _require_logits(self, x: Any) -> None:
        rows = jax.tree.map(
            lambda a: a.astype("float32") if a.dtype.kind == "f" else a,
            rows_at(x, slice(_NUM_TRIED)),
        )
        try:
            is_bounded = gives_probabilities(self._predict, [*self._module.weights.values()], rows)
        except Exception:  # Tracing the model meets the same fault, and explains it.
            return
        if is_bounded:
            family = "Categorical(p" if self._likelihood == "categorical" else "Bernoulli(p.ravel()"
            raise DataError(
                "The network's outputs are probabilities, not logits. Leave out its last softmax "
                f"or sigmoid, or pass likelihood=lambda p: numpyro.distributions.{family})."
            )

    def _distribution(self, output: Any, held: Arrays, y: Any) -> dist.Distribution:
        if callable(self._likelihood):
            return self._likelihood(output)
        if self._likelihood == "categorical":
            _require_classes(output)
            return dist.Categorical(logits=output)
        if math.prod(output.shape[1:]) == 1:
            output = output.reshape(-1)
        if y is not None and jnp.ndim(y) != output.ndim:
            raise DataError(
                f"y has shape {jnp.shape(y)}, where the network's outputs need {output.shape}."
            )
        if self._likelihood == "bernoulli":
            return dist.Bernoulli(logits=output)
        prior = dist.LogNormal(0.0, _NOISE_SPREAD).expand(output.shape[1:]).to_event()
        scale = held[_NOISE] * numpyro.sample("noise_multiple", prior)
        return dist.Normal(output, numpyro.deterministic(_NOISE, scale))

    def _buffers(self, arguments: Mapping[str, Any]) -> Arrays:
        held, x, y = self._held(), as_inputs(nest(arguments).get("x")), arguments.get("y")
        count = count_rows(x)
        if y is not None and np.shape(y)[:1] != (count,):
            raise DataError(f"Network needs a y for each of the {count} rows of x.")
        if self._likelihood in ("categorical", "bernoulli"):
            self._require_logits(x)
        if self._likelihood == "categorical" and is_numbers(y) and _is_one_hot(y):
            raise DataError("y is one-hot, where labels are needed. Pass y.argmax(axis=1).")
        if self._likelihood != "normal" or not is_numbers(y):
            return held
        rows = np.linspace(0, count - 1, min(count, _NUM_RESIDUALS)).astype(int)
        errors = y[rows] - np.nanmean(y, axis=0)
        if self._trained:
            try:
                means = self._apply(
                    self._module.weights, self._module.statistics, rows_at(x, rows), None
                )[0]
                errors = y[rows] - np.reshape(means, y[rows].shape)
            except Exception:  # Tracing the model meets the same fault, and explains it.
                return held
        typical = np.sqrt(np.nanmean(np.square(errors), axis=0))
        return held | {_NOISE: np.where(typical > 0, typical, 1.0)}

    def _declaration(self) -> Declaration:
        is_double = any(np.asarray(a).dtype == np.float64 for a in self._module.weights.values())
        unfrozen = copy.copy(self) if self._layers else self
        unfrozen._layers = None  # noqa: SLF001 (its own)
        return Declaration(self._trained, self._prior_scale is None, is_double, unfrozen)


def _entry(data: Any, name: str) -> Any:
    if not (hasattr(data, "keys") and name in data):
        raise DataError(f"The data has no {name!r}. Pass {{'x': (rows, ...), 'y': (rows,)}}.")
    return data[name]


def _require_classes(output: Any) -> None:
    if output.ndim < 2 or output.shape[-1] < 2:
        raise DataError(
            f"The network's outputs have shape {output.shape}, not (rows, classes). Pass "
            "likelihood='normal' for a regression, or 'bernoulli' for a single logit."
        )


def _is_one_hot(y: np.ndarray) -> bool:
    return (
        y.ndim == 2 and y.shape[1] > 1 and bool(((y == 0) | (y == 1)).all() & (y.sum(1) == 1).all())
    )


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def _is_in(name: str, layer: str) -> bool:
    return name == layer or name.startswith(layer + ".")


buffers_of.register(Network, Network._buffers)  # noqa: SLF001 (its own)
declaration_of.register(Network, Network._declaration)  # noqa: SLF001
