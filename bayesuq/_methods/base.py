"""What a method is, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from numbers import Integral
from typing import ClassVar

import numpy as np

from bayesuq._analysis.padding import padded
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import DataError
from bayesuq._methods.problem import Problem
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.training import refuse_unsampled


@dataclass(frozen=True, eq=False)
class Approximation:
    """A method's answer, as plain arrays. `fit` turns it into a `Posterior`.

    Attributes:
        positions: (chains, draws, problem.size) unconstrained draws; one chain if independent.
        markov: Whether each chain is a Markov chain. If so `fit` checks R-hat and ESS.
        log_q: (chains, draws) log density of the approximation at `positions`, up to a constant.
            If given, `fit` checks it against the posterior by importance sampling.
        log_weights: (chains, draws) unnormalised; `fit` resamples to equal weights.
        num_draws: How many draws per chain to keep; the others only serve the checks.
        anchors: (anchors, problem.size) points at which to linearise predictions.
        anchor_index: (chains, draws) each draw's anchor; the first by default.
        abandoned: (count, problem.size) places that the method reached and left, such as a stuck
            chain's. `fit` looks there for mass that the draws miss.
        sample_stats: (chains, draws) arrays under ArviZ's names, such as `diverging`.
        checks: The method's own checks.
        notes: Sentences on what the method chose by itself.
        info: Named results beside the draws, such as `log_evidence`: numbers, text or arrays.

    Examples:
        >>> positions = np.random.default_rng(0).normal(size=(4, 1000, 2))
        >>> bq.Approximation(positions, markov=True, info={"step_size": 0.5}).info
        {'step_size': 0.5}
    """

    positions: np.ndarray
    markov: bool = field(default=False, kw_only=True)
    log_q: np.ndarray | None = field(default=None, kw_only=True)
    log_weights: np.ndarray | None = field(default=None, kw_only=True)
    num_draws: int | None = field(default=None, kw_only=True)
    anchors: np.ndarray | None = field(default=None, kw_only=True)
    anchor_index: np.ndarray | None = field(default=None, kw_only=True)
    abandoned: np.ndarray | None = field(default=None, kw_only=True)
    sample_stats: Mapping[str, np.ndarray] = field(default_factory=dict, kw_only=True)
    checks: tuple[Check, ...] = field(default=(), kw_only=True)
    notes: tuple[str, ...] = field(default=(), kw_only=True)
    info: Mapping[str, float | str | np.ndarray] = field(default_factory=dict, kw_only=True)


class Method(ABC):
    """A way to approximate a posterior: a frozen dataclass of settings with a `run`.

    Examples:
        >>> class PriorDraws(bq.Method):
        ...     def run(self, problem, key):
        ...         return bq.Approximation(problem.prior_positions(key, 100)[None])
        >>> bq.fit(model, train, PriorDraws()).diagnostics.verdict
        'unchecked'
    """

    name: ClassVar[str] = ""
    # Whether its fits can earn "ok", so that the last checks are worth compiling ahead.
    _can_be_ok: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def __post_init__(self) -> None:
        """Refuse counts that are not counts. A default of `None` leaves one to the method."""
        settings: tuple[Field, ...] = fields(self) if is_dataclass(self) else ()
        for setting in settings:
            value = getattr(self, setting.name)
            is_default_none = value is None and setting.default is None
            if is_default_none or not setting.name.startswith(("num_", "batch_size")):
                continue
            least = 0 if setting.name == "num_warmup" else 1
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise DataError(
                    f"{type(self).__name__}'s {setting.name} must be a whole number of at least "
                    f"{least}; got {value!r}."
                )

    def _prepared(self, bound: BoundModel) -> BoundModel:
        """The model as this method fits it, or a refusal."""
        refuse_unsampled(bound)
        return bound

    @property
    def _takes_padding(self) -> bool:
        """Whether it reads only the whole density, so that rows of weight zero change nothing."""
        return False

    def _compile_ahead(self, bound: BoundModel) -> None:  # noqa: B027 (optional)
        """Ask for programs that `run` will need, so that they compile while the data is checked."""

    @abstractmethod
    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        """Approximate the posterior of `problem`, with all randomness from the JAX key `key`."""


def prepared(method: Method, bound: BoundModel) -> BoundModel:
    """The model whose positions the method's draws are: with what it carries, if it trains."""
    return method._prepared(bound)  # noqa: SLF001 (a hook that is not public)


def working_model(method: Method, bound: BoundModel) -> BoundModel:
    """What the method runs on: the same density, in code that serves more rows if it can."""
    return padded(bound) if method._takes_padding else bound  # noqa: SLF001 (likewise)
