"""`Problem`: the face that a bound model shows to the authors of methods."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bayesuq._analysis.few_rows import few_rows
from bayesuq._analysis.minibatches import require_rows
from bayesuq._analysis.starts import initial_positions, prior_positions, reference_position
from bayesuq._analysis.validation import (
    refuse_bad_indices,
    refuse_outside_support,
    refuse_rounded_counts,
    refuse_unhandled_nan,
    require_order,
)
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel, Terms, bind
from bayesuq._model.coordinates import Layout
from bayesuq._model.source import Batch, Source, read_source
from bayesuq._rewriting.discrete import summed_out
from bayesuq._rewriting.training import refuse_unsampled
from bayesuq._runtime.programs import Program


class Problem:
    """What a method works on. The arguments are those of `fit`.

    A *position* is a vector of shape (size,) that holds every latent site, unconstrained. Functions
    of `(position, data)` are pure and can be traced; pass them `problem.data`, as an argument of
    compiled code, so that the code serves any data of the same shape. Discrete latents are
    already summed out, and have no place in a position.

    Examples:
        >>> problem = bq.Problem(model, train)
        >>> problem.size, problem.num_rows
        (2, 200)
        >>> value, gradient = problem.value_and_grad(np.zeros(2))
        >>> gradient.shape
        (2,)
    """

    def __init__(
        self,
        model: Model,
        data: Any = None,
        *,
        target: str | None = None,
        rows: str | Sequence[str] | None = None,
        weights: Any = None,
        dtype: Any = None,
        network: bool | None = None,
    ) -> None:
        source = read_source(
            model, data, target=target, rows=rows, weights=weights, dtype=dtype, network=network
        )
        self._bound = summed_out(bind_checked(source))
        refuse_unsampled(self._bound)

    @property
    def size(self) -> int:
        """The length of a position."""
        return self._bound.size

    @property
    def dtype(self) -> np.dtype:
        """A position's floating-point type."""
        return self._bound.dtype

    @property
    def data(self) -> Batch:
        """The model's arguments and the rows' weights, as a pytree."""
        return self._bound.data

    @property
    def layout(self) -> Layout:
        """For each latent site, its `start`, `stop` and `shape` in a position."""
        return self._bound.layout

    @property
    def num_rows(self) -> int | None:
        """The number of rows, or `None` if no site observes rows."""
        return self._bound.num_rows

    def log_density(self, position: jax.Array, data: Batch) -> jax.Array:
        """The unnormalised log posterior density of a position, a scalar."""
        return self._bound.log_density(position, data)

    def terms(self, position: jax.Array, data: Batch) -> Terms:
        """The log density's parts, as scalars: `prior`, `jacobian`, `rows` (weighted), `rest`."""
        return self._bound.terms(position, data)

    def row_log_likelihood(self, position: jax.Array, data: Batch) -> jax.Array:
        """Each row's log likelihood, (rows,), without its weight."""
        return self._bound.row_log_likelihood(position, data)

    def constrain(self, position: jax.Array, data: Batch) -> dict[str, jax.Array]:
        """The values of the latent and deterministic sites."""
        return self._bound.constrain(position, data)

    def compile(
        self,
        function: Callable[..., Any],
        /,
        *examples: Any,
        quick: bool = False,
        **static: Hashable,
    ) -> Program:
        """Compile `function(problem, *arguments, **static)` for arguments like `examples`.

        The program is kept for later fits of this model to data of the same shape, so `function`
        must read data from its arguments alone. `quick` compiles faster code that runs slower.
        """
        return self._bound.compile(_OnProblem(function), *examples, quick=quick, **static)

    def value_and_grad(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient, (size,), as NumPy values."""
        return self._bound.value_and_grad(position)

    def initial_positions(self, key: np.ndarray, count: int) -> np.ndarray:
        """Scattered positions, (count, size), with a finite density and gradient."""
        return initial_positions(self._bound, key, count)

    def prior_positions(self, key: np.ndarray, count: int) -> np.ndarray:
        """Prior draws, (count, size); uniform on (-2, 2) where a prior cannot be sampled."""
        return prior_positions(self._bound, key, count)


class _BoundProblem(Problem):
    def __init__(self, bound: BoundModel) -> None:
        self._bound = bound


@dataclass(frozen=True)
class _OnProblem:
    """A function of a problem, as one of a bound model. Equal functions share their programs."""

    function: Callable[..., Any]

    def __call__(self, bound: BoundModel, /, *arguments: Any, **static: Any) -> Any:
        return self.function(as_problem(bound), *arguments, **static)


def as_problem(bound: BoundModel) -> Problem:
    return _BoundProblem(bound)


def bound_model(problem: Problem) -> BoundModel:
    return problem._bound  # noqa: SLF001 (the one way in)


def validate(bound: BoundModel, working: BoundModel | None = None) -> None:
    """Refuse data on which the model's density is undefined, or is silently wrong.

    `working` is the same density as a method will compile it, without discrete latents.
    """
    require_order(bound)
    refuse_unhandled_nan(bound)
    refuse_rounded_counts(bound)
    if few_rows(bound) is not bound:
        refuse_outside_support(bound)
    reference_position(working or summed_out(bound))
    indexed = bound if bound.structure.discrete else working or bound
    refuse_bad_indices(indexed, indexed.arguments, _density_of_arguments)
    if bound.source.weights is not None:
        require_rows(summed_out(bound), "weights=")


def bind_checked(source: Source) -> BoundModel:
    bound = bind(source)
    validate(bound)
    return bound


def _density_of_arguments(bound: BoundModel, position: jax.Array, arguments: Any) -> Any:
    return bound.log_density(position, Batch(arguments))
