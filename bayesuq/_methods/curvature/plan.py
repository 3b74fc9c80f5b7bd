"""From a mode to the Gaussian round it: the choices that both Laplace methods make."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from bayesuq._analysis.few_rows import is_costly
from bayesuq._analysis.minibatches import require_minibatches
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._methods.base import Method
from bayesuq._methods.curvature.gaussians import (
    CentredGaussian,
    Dense,
    Diagonal,
    Kronecker,
    LowRank,
)
from bayesuq._methods.curvature.matrices import GaussNewton, Hessian
from bayesuq._methods.curvature.tuning import choose_tuning
from bayesuq._methods.held_out.folds import row_weights
from bayesuq._methods.held_out.noise import noise_coordinates
from bayesuq._methods.optimising.scales import (
    Scales,
    find_scales,
    has_minibatches,
    site_mask,
    site_names,
)
from bayesuq._methods.optimising.trainer import Trainer
from bayesuq._model.bound import BoundModel
from bayesuq._seeds import generator

DENSE_LIMIT = 5000
_DRAW_ELEMENTS = 20_000_000
_COSTLY_DRAWS = 50
_LOW_RANK_LIMIT = 100_000_000
_MAX_GAIN_LEFT_OUT = 1.0
# Modes nearer than this many sds are one mode.
_SAME_MODE = 0.5

_CHOICES = {
    "curvature": (None, "hessian", "gauss_newton"),
    "structure": (None, "full", "diagonal", "kronecker", "low_rank"),
    "linearize": (None, True, False),
    "tune_scales": (None, True, False),
    "tune_prior": (None, True, False),
}


@dataclass(frozen=True, kw_only=True)
class LaplaceSettings(Method):
    """The settings of both Laplace methods, which document them."""

    num_draws: int | None = None
    curvature: Literal["hessian", "gauss_newton"] | None = None
    structure: Literal["full", "diagonal", "kronecker", "low_rank"] | None = None
    rank: int = 200
    sites: Sequence[str] | None = None
    linearize: bool | None = None
    tune_scales: bool | None = None
    tune_prior: bool | None = None
    num_steps: int | None = None
    batch_size: int | None = None
    validation: Any = field(default=None, repr=False, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise DataError(f"{name} must be one of {allowed}; got {getattr(self, name)!r}.")
        if not isinstance(self.rank, int | np.integer) or self.rank < 1:
            raise DataError(f"rank must be a whole number of at least 1; got {self.rank!r}.")
        if (self.curvature, self.structure) == ("hessian", "kronecker"):
            raise DataError("structure='kronecker' needs curvature='gauss_newton'.")
        if self.sites is not None:
            names = (self.sites,) if isinstance(self.sites, str) else tuple(self.sites)
            object.__setattr__(self, "sites", names)


class LaplaceDefaults(NamedTuple):
    """What a setting left at `None` becomes, and how modes are found."""

    trained: bool = False  # By Adam, to the floor of a valley that may curve both ways.
    tune_scales: bool = False
    linearize: bool = False
    gauss_newton: bool = False
    dense_limit: int = DENSE_LIMIT
    num_draws: int = 2000
    num_members: int = 16
    weighting: str = "evidence"


_FOR_NETWORKS = LaplaceDefaults(True, True, True, True, 2000, 500, 4, "equal")


class LocalGaussian(NamedTuple):
    """A Gaussian over the free coordinates, and the position (size,) round which it lies.

    Its standard deviations are multiplied by `spread`.
    """

    position: np.ndarray
    gaussian: CentredGaussian
    tightening: np.ndarray
    checks: tuple[Check, ...] = ()
    spread: float = 1.0
    notes: tuple[str, ...] = ()

    def is_at(self, mode: np.ndarray, free: np.ndarray) -> bool:
        """Whether `mode` (size,) is this one, in the coordinates `free`."""
        gap = self.gaussian.whiten((mode - self.position)[None, free])
        return bool(np.linalg.norm(gap) <= _SAME_MODE)


class LaplacePlan:
    """What is expanded, and how. Refuses at once what would not fit in memory.

    Attributes:
        free: The coordinates that the Gaussian covers.
        held: (size,) a mask of the scales, which it does not cover.
        tuned: (size,) a mask of those of them that are set by the marginal likelihood.
        tightened: The sites whose fixed prior is narrowed by the marginal likelihood.
        tuning: What held-out rows set.
    """

    def __init__(
        self,
        bound: BoundModel,
        settings: LaplaceSettings,
        key: np.ndarray,
        given: np.ndarray | None = None,
    ) -> None:
        defaults = _FOR_NETWORKS if bound.treatment.train_stochastically else LaplaceDefaults()
        bound = bound if defaults.trained else bound.astype("float64")
        tune_scales = defaults.tune_scales if settings.tune_scales is None else settings.tune_scales
        self.linearize = defaults.linearize if settings.linearize is None else settings.linearize
        self.tuning = choose_tuning(
            bound,
            settings.validation,
            noise=tune_scales,
            spread=settings.tune_prior if self.linearize else False,
            is_given=given is not None,
        )
        if self.tuning.holds_out:
            # With weights of its own, the model shares its compiled code with its folds.
            bound = bound.with_data({}, row_weights(bound))
        self.bound, self.settings, self.defaults, self._key = bound, settings, defaults, key
        self._last: GaussNewton | None = None
        names = bound.layout if settings.sites is None else settings.sites
        if not names or not set(names) <= set(bound.layout):
            raise DataError(
                f"sites must name some of the latent sites {list(bound.layout)}; got {names}."
            )
        tune_prior = settings.tune_prior
        tune_prior = bound.treatment.tune_prior if tune_prior is None else tune_prior
        nothing = np.zeros(bound.size, bool)
        self.scales = (
            find_scales(bound, key)
            if tune_scales or tune_prior
            else Scales(nothing, nothing, {}, ())
        )
        self.tunes_scales = tune_scales
        self.held = self.scales.all if tune_scales else nothing
        free = site_mask(bound, names) & ~self.held
        self.free = np.flatnonzero(free)
        self._given = nothing if given is None else given
        self.tuned = self.held & ~self._given
        if settings.sites is not None:
            # The evidence says nothing of the prior of weights that it does not integrate over.
            governing = {parent for name in names for parent in bound.structure.sites[name].parents}
            governing |= {
                name for name, powers in self.scales.multiplied.items() if powers[free].any()
            }
            self.tuned &= self.scales.of_noise | site_mask(bound, governing)
        self.tightened = [name for name in self.scales.unscaled if tune_prior and name in names]
        size = len(self.free)
        if not size:
            raise DataError(
                f"{list(names)} are all scales. Add other sites, or pass tune_scales=False."
            )
        dense = size <= defaults.dense_limit
        factored = settings.structure == "kronecker"
        fisher = factored or ((defaults.gauss_newton or not dense) and has_minibatches(bound))
        self.curvature = settings.curvature or ("gauss_newton" if fisher else "hessian")
        large = "kronecker" if self.curvature == "gauss_newton" else "diagonal"
        self.structure = settings.structure or ("full" if dense else large)
        if self.curvature == "gauss_newton":
            require_minibatches(bound, "Gauss-Newton curvature")
        if self.structure == "full" and size > DENSE_LIMIT:
            raise UnsupportedModelError(
                f"A full precision over {size:,} parameters is past the limit of {DENSE_LIMIT:,}. "
                "Use structure='kronecker', 'low_rank' or 'diagonal', or fewer sites."
            )
        if self.structure == "low_rank" and size * min(settings.rank, size) > _LOW_RANK_LIMIT:
            raise UnsupportedModelError(
                f"rank times {size:,} parameters is past the limit of {_LOW_RANK_LIMIT:,}. Lower "
                "rank, or use structure='kronecker'."
            )

    @cached_property
    def trainer(self) -> Trainer:
        num_steps, batch_size = self.settings.num_steps, self.settings.batch_size
        return Trainer(self.bound, self._key, num_steps=num_steps, batch_size=batch_size)

    @property
    def is_tuning(self) -> bool:
        return bool(self.tuned.any() or self.tightened)

    @property
    def num_draws(self) -> int:
        """How many draws the fit keeps."""
        return self.settings.num_draws or min(self.defaults.num_draws, self.affordable_draws)

    @property
    def affordable_draws(self) -> int:
        if is_costly(self.bound):
            return _COSTLY_DRAWS
        return max(100, _DRAW_ELEMENTS // self.bound.size)

    def noise_at(self, position: np.ndarray) -> np.ndarray:
        """(size,) a mask of the coordinates by which held-out rows may set the noise."""
        if not self.tuning.noise:
            return np.zeros(self.bound.size, bool)
        return noise_coordinates(self.bound, position) & ~self._given

    def with_scales_fixed(self, bound: BoundModel) -> "LaplacePlan":
        """The same choices for a fold's model, where only fixed priors are left to narrow."""
        plan = copy.copy(self)
        plan.bound, plan.tuned, plan._last = bound, np.zeros(bound.size, bool), None  # noqa: SLF001
        return plan

    def notes(self) -> tuple[str, ...]:
        """What was chosen."""
        kind = {"hessian": "exact Hessian", "gauss_newton": "Gauss-Newton matrix"}[self.curvature]
        notes = [
            f"The precision is the {kind}, {self.structure.replace('_', ' ')}, over "
            f"{len(self.free):,} of {self.bound.size:,} parameters."
        ]
        if self.defaults.trained and self.curvature == "hessian":
            notes.append(
                "Where the Hessian is flatter than the prior, the prior's curvature is used."
            )
        if self.tuned.any():
            notes.append(
                f"The scales {site_names(self.bound, self.tuned)} are fixed where they maximise "
                "the marginal likelihood times their priors."
            )
        if self.tightened:
            notes.append(
                f"The fixed priors of {self.tightened} are narrowed where that raises the marginal "
                "likelihood; tune_prior=False keeps them."
            )
        if self.linearize:
            notes.append("Predictions are linearised in the parameters round the mode.")
        return tuple(notes)

    def _curvature(self, position: np.ndarray, tightening: np.ndarray, key: np.ndarray) -> Hessian:
        if self.curvature == "hessian":
            return Hessian(self.bound, position, self.free, tightening)
        size = len(self.free)
        # As many gradients as take a few seconds, and enough for the structure to be stable.
        budget = {
            "full": max(5e10 / size**2, 8 * size),
            "low_rank": max(2e10 / size / self.settings.rank, 4 * self.settings.rank),
            "kronecker": max(1e10 / size**1.5, 256),
            "diagonal": max(2e8 / size, 256),
        }[self.structure]
        # While only the prior is tuned, what the rows say stays the same.
        if self._last is not None and np.array_equal(self._last.position, position):
            self._last.retighten(tightening)
            return self._last
        budget = int(min(budget, 200_000))
        self._last = GaussNewton(self.bound, position, self.free, tightening, key, budget)
        return self._last

    def _gaussian(self, curvature: Hessian, key: np.ndarray) -> CentredGaussian:
        repair = self.defaults.trained and self.curvature == "hessian"
        if self.structure == "kronecker" and isinstance(curvature, GaussNewton):
            return Kronecker(curvature)
        if self.structure == "low_rank":
            return LowRank(curvature, self.settings.rank, generator(key))
        if self.structure == "diagonal":
            diagonal = curvature.diagonal()
            return Diagonal(np.maximum(diagonal, curvature.prior) if repair else diagonal)
        precision = curvature.dense()
        if repair:
            values, vectors = np.linalg.eigh(precision - np.diag(curvature.prior))
            precision = (vectors * np.maximum(values, 0)) @ vectors.T + np.diag(curvature.prior)
        return Dense(precision)

    def expand(
        self, position: np.ndarray, tightening: np.ndarray, key: np.ndarray
    ) -> tuple[Hessian, CentredGaussian]:
        """The curvature at a position, and its Gaussian."""
        curvature = self._curvature(position, tightening, key)
        try:
            return curvature, self._gaussian(curvature, key)
        except np.linalg.LinAlgError:
            raise InferenceError(
                "The precision at the mode is not positive definite, so no Gaussian fits it: some "
                "direction has no curvature from the data or the prior. Give every site a proper "
                "prior and try curvature='gauss_newton', or use nuts."
            ) from None

    def gaussian_at(
        self,
        position: np.ndarray,
        key: np.ndarray,
        *checks: Check,
        tightening: np.ndarray | None = None,
    ) -> LocalGaussian:
        """The Gaussian at a position."""
        tightening = np.zeros(self.bound.size) if tightening is None else tightening
        gaussian = self.expand(position, tightening, key)[1]
        if isinstance(gaussian, LowRank):
            reason = (
                f"rank={self.settings.rank} leaves out directions in which the data are up to "
                f"{gaussian.least_gain:.3g} times as precise as the prior, so the draws are too "
                "wide. Raise rank, or use structure='kronecker'."
            )
            checks += (
                Check.at_most("gain_left_out", gaussian.least_gain, _MAX_GAIN_LEFT_OUT, reason),
            )
        return LocalGaussian(position, gaussian, tightening, checks)
