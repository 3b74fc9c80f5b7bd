"""Simulation-based calibration: does a method recover parameters drawn from the prior?

From Talts et al. (2018), "Validating Bayesian inference algorithms with simulation-based
calibration", with the log likelihood as a test quantity after Modrák et al. (2025).
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

from bayesuq._conditioning.prior import require_generative, simulate
from bayesuq._diagnostics.verdict import Check, Diagnostics
from bayesuq._errors import DataError, InferenceError, InferenceWarning, UnsupportedModelError
from bayesuq._methods.base import Method
from bayesuq._methods.label_symmetry import label_symmetry
from bayesuq._methods.problem import bind_checked
from bayesuq._methods.registry import resolve_method
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.source import Batch, read_source
from bayesuq._posterior.fitting import fit_bound
from bayesuq._progress import bar, showing
from bayesuq._rewriting.discrete import continuous_part, summed_out, with_discrete
from bayesuq._rewriting.training import refuse_unsampled
from bayesuq._seeds import derive_key, generator
from bayesuq._workbench.executors import as_finished, check_executor

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_FALSE_ALARM_RATE = 0.01
_FEWEST_TO_CERTIFY = 50
_MAX_FAILED_SHARE = 0.05
_MAX_PARAMETERS = 64
_MOST_DRAWS, _FEWEST_THINNED = 100, 20
_PANELS = 12
# A worker analyses the model once for each task that it is sent.
_SIMULATIONS_PER_TASK = 10
_LOG_LIKELIHOOD = "log likelihood"


@dataclass(frozen=True, eq=False)
class SBCResult:
    """The outcome of `sbc`.

    Attributes:
        method: The method's name.
        ranks: A row per simulation that was fitted, a column per quantity: the share of draws below
            the true value, with ties and steps broken at random. Uniform if the method is right.
        diagnostics: A check per quantity, whose value is a p-value, and one on the failed fits.
        fit_verdicts: Each simulation's own verdict, or `"failed"`.
        failures: The error of each simulation that failed, by its number.

    Examples:
        >>> result = bq.sbc(model, train, "laplace", num_simulations=10)
        >>> len(result.ranks), result.diagnostics.verdict  # too few simulations for "ok"
        (10, 'unchecked')
    """

    method: str
    ranks: pd.DataFrame = field(repr=False)
    diagnostics: Diagnostics
    fit_verdicts: tuple[str, ...] = field(repr=False)
    failures: dict[int, str] = field(repr=False)

    def __repr__(self) -> str:
        heading = (
            f"Simulation-based calibration of {self.method}: {self.diagnostics.verdict} "
            f"({len(self.fit_verdicts)} simulations, {self.ranks.shape[1]} quantities)"
        )
        reasons = self.diagnostics.reasons if self.diagnostics.verdict == "bad" else []
        return "\n  ".join([heading, *reasons, *self.diagnostics.notes])

    def plot(self, quantities: Sequence[str] | None = None) -> Figure:
        """ArviZ's plot of each ECDF of ranks minus the uniform one, which is flat if all is well.

        Args:
            quantities: Columns of `ranks`; by default the 12 that look worst.
        """
        import xarray as xr
        from arviz_plots import plot_ecdf_pit

        p_values = {check.name: check.value for check in self.diagnostics.checks}
        if quantities is None:
            worst = sorted(self.ranks, key=p_values.__getitem__)[:_PANELS]
            quantities = [name for name in self.ranks if name in worst]
        quantities = [quantities] if isinstance(quantities, str) else list(quantities)
        if not quantities or not set(quantities) <= set(self.ranks):
            raise DataError(f"quantities must be among {list(self.ranks)}; got {quantities}.")
        # Numbered, since a tree's variables cannot have "/" in their names.
        ranks = self.ranks[quantities].to_numpy().T
        columns = {f"q{at}": (("chain", "draw"), row[None]) for at, row in enumerate(ranks)}
        plots = plot_ecdf_pit(
            xr.DataTree.from_dict({"prior_sbc": xr.Dataset(columns)}),
            sample_dims=["chain", "draw"],
            backend="matplotlib",
            visuals={"xlabel": {"text": "rank"}, "remove_axis": False},
            figure_kwargs={"layout": "constrained"},
        )
        count = ranks.shape[1]
        reach = max(np.abs(np.sort(ranks) - np.arange(count) / count).max(), 2 / count**0.5)
        for column, name in zip(columns, quantities, strict=True):
            ax = plots.viz["plot"][column].item()
            # ArviZ prints the p-value of a test of its own, which need not match the verdict's.
            for text in list(ax.texts):
                text.remove()
            ax.set_title(f"{name} (p = {p_values[name]:.2g})", parse_math=False)
            ax.set_ylim(-1.15 * reach, 1.15 * reach)
        return plots.viz["figure"].item()


def sbc(
    model: Model,
    data: Any,
    method: str | Method = "nuts",
    *,
    num_simulations: int = 200,
    seed: int = 0,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> SBCResult:
    """Test a method on data simulated from the model's prior, where the truth is known.

    Each simulation draws parameters, then every observed argument, fits them, and ranks the true
    values among the draws. A right method gets the verdict `"bad"` about 1% of the time at most.

    Args:
        model: A NumPyro model whose priors can be sampled.
        data: As in `fit`. The inputs are kept; of the target only the shape is used.
        method: A method's name, or its settings.
        num_simulations: More of them find smaller faults. A verdict of `"ok"` takes 50.
        seed: The same seed gives the same result, whatever the executor.
        executor: Runs the fits: any `concurrent.futures` executor, or a Dask client's.
        progress: As in `fit`.

    Raises:
        UnsupportedModelError: Data cannot be simulated from the model.
        InferenceError: Every fit failed.

    Warns:
        InferenceWarning: The verdict is `"bad"`.

    Examples:
        >>> bq.sbc(model, train, "laplace", num_simulations=10).failures
        {}
    """
    import pandas as pd

    method = resolve_method(method)
    derive_key(seed)
    if not isinstance(num_simulations, int | np.integer) or num_simulations < 2:
        raise DataError(
            f"num_simulations must be a whole number of at least 2; got {num_simulations!r}."
        )
    check_executor(executor)
    bound = bind_checked(read_source(model, data))
    refuse_unsampled(bound)
    require_generative(bound)

    step = 1 if executor is None else _SIMULATIONS_PER_TASK
    tasks = (range(num_simulations)[at : at + step] for at in range(0, num_simulations, step))
    jobs = ((numbers, partial(_run, bound, method, seed, numbers)) for numbers in tasks)
    found: dict[int, _Simulation] = {}
    with showing(progress, method.name), bar("simulations", num_simulations) as advance:
        for numbers, result in as_finished(jobs, executor):
            found.update(zip(numbers, result(), strict=True))
            advance(len(numbers))
    outcomes = [found[number] for number in range(num_simulations)]
    failures = {number: o.failure for number, o in enumerate(outcomes) if o.ranks is None}
    if len(failures) == num_simulations:
        raise InferenceError(f"{method.name} failed on every simulation. The first: {failures[0]}")
    fitted = {number: o.ranks for number, o in enumerate(outcomes) if o.ranks is not None}
    ranks = pd.DataFrame(list(fitted.values()), list(fitted), _labels(bound))
    ranks.index.name = "simulation"
    verdicts = tuple(outcome.verdict for outcome in outcomes)
    diagnostics = _judge(ranks, verdicts, failures)
    if diagnostics.verdict == "bad":
        message = f"{method.name} fails simulation-based calibration. {diagnostics.reasons[0]}"
        warnings.warn(message, InferenceWarning, stacklevel=2)
    return SBCResult(method.name, ranks, diagnostics, verdicts, failures)


class _Simulation(NamedTuple):
    verdict: str
    ranks: np.ndarray | None = None
    failure: str = ""


def _run(bound: BoundModel, method: Method, seed: int, numbers: range) -> list[_Simulation]:
    outcomes = []
    for number in numbers:
        try:
            outcomes.append(_run_one(bound, method, seed, number))
        except UnsupportedModelError:
            raise
        except Exception as error:  # A method may be the user's own, and raise anything.
            outcomes.append(_Simulation("failed", failure=f"{type(error).__name__}: {error}"))
    return outcomes


def _run_one(bound: BoundModel, method: Method, seed: int, number: int) -> _Simulation:
    # The data sets do not depend on the method, so that methods meet the same ones.
    truth, simulated = simulate(bound, derive_key(seed, "simulation", number))
    label = f"{method.name} {number}"
    fitted = fit_bound(
        simulated, method, derive_key(seed, label), seed=seed, label=label, progress=False
    )
    positions = _in_any_labelling(
        simulated, fitted.draws.positions, derive_key(seed, label, "labels")
    )
    values = at_positions(simulated, _quantities, np.vstack([truth, positions]))
    if np.isnan(values).any():
        raise InferenceError("The log likelihood is NaN at some draws.")
    true, draws = values[0], values[1:]
    count = min(len(draws), _MOST_DRAWS)
    if fitted.draws.markov:
        count = min(count, max(_FEWEST_THINNED, _effective_draws(draws, fitted.draws.num_chains)))
    draws = draws[np.linspace(0, len(draws), count, endpoint=False).astype(int)]
    # A value that the model fixes, as on a correlation matrix's diagonal, ties up to rounding.
    tied = np.isclose(draws, true, rtol=1e-14, atol=0)
    jitter = generator(derive_key(seed, label, "ties")).random(len(true))
    ranks = ((draws < true) & ~tied).sum(axis=0) + jitter * (1 + tied.sum(axis=0))
    return _Simulation(fitted.diagnostics.verdict, ranks / (count + 1))


def _in_any_labelling(bound: BoundModel, positions: np.ndarray, key: np.ndarray) -> np.ndarray:
    """A mixture's draws have been relabelled, but the truth's labels are as the prior drew them."""
    continuous = continuous_part(bound, positions)
    if (symmetry := label_symmetry(summed_out(bound), continuous)) is None:
        return positions
    continuous = symmetry.scrambled(continuous, generator(key))
    return with_discrete(bound, continuous, key) if bound.structure.discrete else continuous


def _effective_draws(draws: np.ndarray, num_chains: int) -> int:
    """Half the least ESS: draws that far apart are about independent."""
    from arviz_stats.base import array_stats

    with np.errstate(all="ignore"):
        ess = array_stats.ess(draws.T.reshape(draws.shape[1], num_chains, -1), method="bulk")
    return int(np.min(ess, initial=len(draws), where=np.isfinite(ess)) / 2)


def _tested_elements(bound: BoundModel) -> dict[str, np.ndarray]:
    """Flat indices into each latent: all of a small site, and an even spread of a large one."""
    sizes = {name: math.prod(bound.structure.sites[name].shape) for name in bound.layout}
    most = _MAX_PARAMETERS
    while most > 1 and sum(min(size, most) for size in sizes.values()) > _MAX_PARAMETERS:
        most -= 1
    return {n: np.linspace(0, size - 1, min(size, most)).astype(int) for n, size in sizes.items()}


def _labels(bound: BoundModel) -> list[str]:
    labels = []
    for name, indices in _tested_elements(bound).items():
        shape = bound.structure.sites[name].shape
        for index in indices:
            place = ", ".join(map(str, np.unravel_index(index, shape)))
            labels.append(f"{name}[{place}]" if shape else name)
    return [*labels, _LOG_LIKELIHOOD]


def _quantities(bound: BoundModel, position: Any, data: Batch) -> Any:
    sites = bound.sites(position, data)
    parts = [sites[name].value.ravel()[at] for name, at in _tested_elements(bound).items()]
    terms = bound.add_up(sites)
    return jnp.concatenate([*parts, (terms.rows + terms.rest)[None]])


def _test(ranks: np.ndarray) -> tuple[float, str]:
    """A p-value for uniform `ranks` (simulations,), and what the departure looks like.

    Normal scores give exact tests of location and spread, which have the most power against the
    usual faults; Kolmogorov-Smirnov covers any other. Bonferroni joins the three.
    """
    from scipy.stats import ks_1samp

    scores, count = special.ndtri(ranks), len(ranks)
    shift, squares = scores.mean(), np.sum((scores - scores.mean()) ** 2)
    wide, narrow = special.chdtr(count - 1, squares), special.chdtrc(count - 1, squares)
    p_value, fault = min(
        (2 * special.ndtr(-abs(shift) * count**0.5), "too low" if shift > 0 else "too high"),
        (2 * min(wide, narrow), "too wide" if wide < narrow else "too narrow"),
        (ks_1samp(ranks, lambda rank: rank).pvalue, "of the wrong shape"),
    )
    return min(1.0, 3 * float(p_value)), fault


def _judge(ranks: pd.DataFrame, verdicts: tuple[str, ...], failures: dict[int, str]) -> Diagnostics:
    checks, notes = [], []
    threshold, enough = _FALSE_ALARM_RATE / ranks.shape[1], len(ranks) >= _FEWEST_TO_CERTIFY
    for name in ranks:
        p_value, fault = _test(ranks[name].to_numpy())
        reason = (
            f"The draws of {name!r} are {fault}: the true value's ranks are not uniform "
            f"(p = {p_value:.2g}, under {threshold:.2g}). Use a richer method, or run it longer."
        )
        checks.append(Check.at_least(name, p_value, threshold, reason, certifies=enough))
    # Whether a fit fails depends on its data, not on the truth, so the others' ranks stay uniform.
    failed = f"{len(failures)} of {len(verdicts)} fits failed and have no ranks."
    if failures:
        failed += f" The first: {failures[min(failures)]}"
        notes.append(failed)
    share = len(failures) / len(verdicts)
    checks.append(Check.at_most("failed_fits", share, _MAX_FAILED_SHARE, failed))
    if bad := verdicts.count("bad"):
        notes.append(f"{bad} of {len(verdicts)} fits had the verdict bad; their ranks are counted.")
    if not enough:
        notes.append(f"The verdict ok takes {_FEWEST_TO_CERTIFY} fits. Raise num_simulations.")
    return Diagnostics(tuple(checks), tuple(notes))
