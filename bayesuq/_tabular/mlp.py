"""The ready neural network: a multilayer perceptron as a plain NumPyro model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from bayesuq._errors import DataError
from bayesuq._model.arguments import buffers_of, current_buffers


class _Units(NamedTuple):
    """The means and standard deviations of the training rows."""

    x_location: Any = 0.0
    x_scale: Any = 1.0
    y_location: Any = 0.0
    y_scale: Any = 1.0


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _finite(arguments: Mapping[str, Any], name: str) -> np.ndarray:
    """One bad value would spread to every row through the mean, and could then not be named."""
    if arguments.get(name) is None:
        raise DataError("MLP needs the data as {'x': (rows, features), 'y': (rows,)}.")
    try:
        values = np.atleast_1d(np.asarray(arguments[name], dtype=float))
    except (TypeError, ValueError) as error:
        raise DataError(f"MLP's {name!r} must hold numbers. Encode text as numbers.") from error
    if len(bad := np.argwhere(~np.isfinite(values))):
        raise DataError(f"{name!r} is NaN or infinite in row {bad[0, 0]}. Drop or fill in the row.")
    return values


def _location_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column. A constant column, whose computed spread is rounding, keeps its units."""
    location = values.mean(axis=0)
    scale = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1.0)
    # Saved fits hold no units, and were made with standardised columns left exactly as they are.
    standard = (np.abs(location) < 1e-6) & (np.abs(scale - 1) < 1e-6)
    return np.where(standard, 0.0, location), np.where(standard, 1.0, scale)


def _scale(name: str, median: float, spread: float = 1.0) -> jax.Array:
    # The site is a multiple of the median, so that methods which start it near 1 start well.
    return median * numpyro.sample(name, dist.LogNormal(0.0, spread))


def _standard_normal(name: str, *shape: int) -> jax.Array:
    return numpyro.sample(name, dist.Normal().expand(shape).to_event())


def _weights(
    layer: str, inputs: int, outputs: int, *, size: float = 1.0, spread: float = 1.0
) -> jax.Array:
    """(inputs, outputs) weights under a learnt scale, which gives outputs of about `size`."""
    weights = _standard_normal(f"weights_{layer}", inputs, outputs)
    return weights * _scale(f"scale_{layer}", size / math.sqrt(inputs), spread)


@dataclass(frozen=True, kw_only=True)
class MLP:
    """A Bayesian multilayer perceptron. An instance is a NumPyro model, `model(x, y=None)`.

    `x` is (rows, features) and `y` is (rows,), both in their own units: `fit` standardises them by
    the training rows. Hidden units are tanh, and each layer has standard normal weights times a
    learnt scale, so there is no prior to tune. Fit it with `"mclmc"`.

    Attributes:
        hidden_sizes: The width of each hidden layer.
        num_classes: How many classes, labelled from 0. `None` for regression.
        noise: Whether the noise of a regression is `"input_dependent"` or `"constant"`.
        likelihood: `"normal"` noise, or `"student_t"` with learnt degrees of freedom.

    Examples:
        >>> rows = {"x": train[["x"]], "y": train["y"]}
        >>> fitted = bq.fit(bq.MLP(hidden_sizes=(8,)), rows, bq.DeepEnsemble(num_members=3))
        >>> fitted.predict({"x": [[0.0], [1.0]]}).mean.round()
        array([1., 3.])
    """

    hidden_sizes: tuple[int, ...] = (50,)
    num_classes: int | None = None
    noise: Literal["input_dependent", "constant"] = "input_dependent"
    likelihood: Literal["normal", "student_t"] = "normal"

    def __post_init__(self) -> None:
        sizes = self.hidden_sizes
        if not (isinstance(sizes, tuple | list) and sizes and all(_is_count(n, 1) for n in sizes)):
            raise DataError(
                f"MLP's hidden_sizes must list each layer's width, as in (50,); got {sizes!r}."
            )
        object.__setattr__(self, "hidden_sizes", tuple(int(size) for size in sizes))
        if self.num_classes is not None and not _is_count(self.num_classes, 2):
            raise DataError(
                "MLP's num_classes must be a whole number of at least 2, or None for regression; "
                f"got {self.num_classes!r}."
            )
        choices = {"noise": ("input_dependent", "constant"), "likelihood": ("normal", "student_t")}
        for name, allowed in choices.items():
            value = getattr(self, name)
            if value not in allowed:
                raise DataError(f"MLP's {name} must be one of {allowed}; got {value!r}.")
            if self.num_classes is not None and value != allowed[0]:
                raise DataError(f"MLP's {name} is for regression: drop it, or num_classes.")

    def __call__(self, x: Any, y: Any = None) -> None:
        units = current_buffers.get() or _Units()
        inputs = jnp.reshape(x, (len(x), -1))
        # Features by rows: on a CPU this layout makes the gradient about twice as fast.
        inputs = ((inputs - units.x_location) * (1 / units.x_scale)).T
        hidden = inputs
        for index, width in enumerate(self.hidden_sizes):
            weights = _weights(str(index), len(hidden), width)
            bias = _standard_normal(f"bias_{index}", width) * _scale(f"bias_scale_{index}", 1.0)
            with_ones = jnp.concatenate([hidden, jnp.ones((1, len(x)))])
            hidden = jnp.tanh(jnp.concatenate([weights, bias[None]]).T @ with_ones)
        # With a scale of its own, each of the last units can matter far more than the others.
        gains = numpyro.sample("unit_scales", dist.LogNormal().expand([len(hidden)]).to_event())
        weights = _weights("out", len(hidden), self.num_classes or 1)
        bias = _standard_normal("bias_out", self.num_classes or 1)
        if self.num_classes is None:
            likelihood = self._regression(units, inputs, hidden, gains, weights, bias)
        else:
            likelihood = dist.Categorical(logits=((gains[:, None] * weights).T @ hidden).T + bias)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("obs", likelihood, obs=y)

    def _regression(
        self,
        units: _Units,
        inputs: jax.Array,
        hidden: jax.Array,
        gains: jax.Array,
        weights: jax.Array,
        bias: jax.Array,
    ) -> dist.Distribution:
        noise = _scale("noise", 0.2, spread=2.0)
        if self.noise == "input_dependent":
            # A free hand would explain hard rows away as noise, so trends come cheaper than bumps.
            bumps = gains * _weights("noise", len(hidden), 1, size=0.02, spread=0.5)[:, 0]
            level = bumps @ hidden + 0.4 * _standard_normal("noise_slopes", len(inputs)) @ inputs
            # Unlike an exponential, this ramp can neither vanish nor overflow far from the data.
            noise = noise * (0.25 + (level + jnp.sqrt(level**2 + 4)) / 2)
        mean = (gains * weights[:, 0]) @ hidden + bias
        mean = units.y_location + units.y_scale * mean
        noise = units.y_scale * noise
        if self.likelihood == "normal":
            return dist.Normal(mean, noise)
        # Above 2, so that predictions have a variance.
        return dist.StudentT(2 + _scale("tail", 5.0), mean, noise)


@buffers_of.register
def _buffers_of(model: MLP, arguments: Mapping[str, np.ndarray]) -> _Units:
    """Taken once from the training rows, so that rows stay independent."""
    x, y = _finite(arguments, "x"), _finite(arguments, "y")
    if x.size == 0 or y.shape != x.shape[:1]:
        raise DataError(
            f"MLP needs x of shape (rows, features) and y of shape (rows,); got {x.shape} and "
            f"{y.shape}. Give one target value for each row."
        )
    if model.num_classes is None and np.ptp(y) == 0:
        raise DataError("y is the same in every row, so its noise cannot be learnt. Check y.")
    return _Units(*_location_and_scale(x.reshape(len(x), -1)), *_location_and_scale(y))
