"""Predictive checks: statistics of the data beside those of data that the fit would give.

Each statistic is taken of the data and of a replicate under the same draw (Gelman et al., 1996).
"""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas
from scipy import stats

from bayesuq._checking.discrepancies import BY_KIND, OF_VALUES, DataSets, Discrepancy, by_group
from bayesuq._checking.loo import FEWEST_DRAWS, without_row
from bayesuq._checking.row_likelihoods import target_outcomes
from bayesuq._checking.schemes import is_lagged, observed_sites
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._families.censoring import is_censored, is_missing
from bayesuq._families.wrappers import core
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions, data_size
from bayesuq._model.sites import Site
from bayesuq._model.source import Batch, is_text
from bayesuq._posterior.draws import sites_at_draw
from bayesuq._posterior.record import FitState
from bayesuq._posterior.replicates import replicable_sites, replicate, reshaping_factor, stepwise
from bayesuq._queries.row_factors import Censoring, with_row_factors
from bayesuq._seeds import derive_key, generator, split_key

# For each of about twenty tails, so that a right model is seldom flagged on any.
THRESHOLD = 0.003
_NUM_REPLICATES = 2000
_VALUES_AT_ONCE = 10_000_000
_MAX_GROUPINGS = 3
_MAX_PIT_ROWS = 2000
_NUM_TRIES = 64
_CLASSES = (dist.CategoricalProbs, dist.CategoricalLogits)
_PIT = Discrepancy(
    lambda _: np.empty(0),
    "Rows do not fall evenly in their leave-one-out predictive distributions. Try another "
    "likelihood.",
)


def check_predictions(state: FitState, groups: Any, target: str | None = None) -> pandas.DataFrame:
    bound = state.require_model().aimed_at(target)
    if len(sites := observed_sites(bound)) == 1:
        return _check_site(state, bound.aimed_at(sites[0]), groups)
    if not (sites := tuple(name for name in sites if bound.structure.sites[name].shape[:1] > (1,))):
        raise UnsupportedModelError(
            "Predictive checks need a site that observes two rows or more. Observe the rows in one "
            "statement, or with scan."
        )
    tables = {name: _check_site(state, bound.aimed_at(name), groups) for name in sites}
    table = pandas.concat([each.rename(f"{name}: ".__add__) for name, each in tables.items()])
    table.attrs = {
        "notes": [f"{n}: {note}" for n, each in tables.items() for note in each.attrs["notes"]]
    }
    return table


def _check_site(state: FitState, bound: BoundModel, groups: Any) -> pandas.DataFrame:
    target, facts = bound.target, bound.structure.sites[bound.target]
    if target not in bound.derived(replicable_sites):
        factor = reshaping_factor(bound)
        reason = (
            f"the factor {factor!r} may be part of its" if factor else "it has no sampler for its"
        )
        raise UnsupportedModelError(
            f"Cannot replicate site {target!r}, since {reason} likelihood. Write the likelihood as "
            "one distribution that can be sampled."
        )
    is_series = is_lagged(bound, target)
    observed, is_discrete = target_outcomes(bound, state.draws.positions)
    bound = with_row_factors(bound, state.draws.positions)[0]
    rows = np.flatnonzero(~is_missing(observed).reshape(len(observed), -1).any(axis=1))
    if len(rows) < 2:
        raise DataError(f"Predictive checks need at least two whole rows of {target!r}.")
    censored = bool(is_censored(observed).any())
    is_class = bound.structure.sites[target].family.startswith(("Bern", "Categ", "OrderedLog"))
    kind = "categorical" if is_class else "count" if is_discrete else "continuous"
    chosen = dict(BY_KIND[kind])
    if is_series:  # Replicates then follow the real past, not each other.
        chosen = {name: each for name, each in chosen.items() if name not in OF_VALUES}
    for name, labels in _groupings(bound, groups, len(observed)).items():
        chosen |= by_group(name, pandas.factorize(labels[rows], use_na_sentinel=False)[0], kind)

    draws = np.linspace(0, len(state.draws.positions), _NUM_REPLICATES, False).astype(int)
    keys = split_key(derive_key(state.seed, "predictive checks"), len(draws))
    random = generator(keys[0])
    pit_rows = random.permutation(rows)[:_MAX_PIT_ROWS]
    step = int(np.clip(_VALUES_AT_ONCE // data_size(bound), 1, 250))
    pairs: dict[str, list[np.ndarray]] = {name: [] for name in chosen}
    below, terms = [], []
    for start in range(0, len(draws), step):
        inputs = (state.draws.points(draws[start : start + step]), keys[start : start + step])
        *arrays, term = at_positions(bound, _beside_replicate, inputs, censored=censored)
        below.append(np.sign(arrays[0][:, pit_rows, 0] - arrays[1][:, pit_rows, 0]))
        terms += [term[:, pit_rows]] if target in bound.structure.row_sites else []
        real, replicated, mean, sd = (array[:, rows].astype(float) for array in arrays)
        both = DataSets(real, mean, sd), DataSets(replicated, mean, sd)
        with np.errstate(all="ignore"):
            for name, discrepancy in chosen.items():
                pairs[name].append(np.stack([discrepancy.compute(each) for each in both]))
    found = {name: _compared(np.hstack(pairs[name]), chosen[name]) for name in chosen}
    for name, sign in (("minimum", -1), ("maximum", 1)):
        if found.get(name):
            extreme = rows[np.argmax((sign * real).max(axis=(0, 2)))]
            found[name] = (*found[name][:-1], found[name][-1].format(row=extreme))
    is_number = observed.ndim == 1 and not (is_class or censored)
    if not (obstacle := _why_no_loo_pit(state, bound, is_number, is_series)):
        once = np.unique(draws, return_index=True)[1]
        found["loo_pit"] = _loo_pit(np.vstack(below)[once], np.vstack(terms)[once], random)
        if not found["loo_pit"]:
            obstacle = "the weights that leave a row out fail on over 5% of the rows"
    table = pandas.DataFrame.from_dict(
        {name: row for name, row in found.items() if row},
        "index",
        columns=["observed", "expected", "p_value", "flagged", "finding"],
    )
    if state.diagnostics.verdict == "bad":
        table.loc[table["flagged"], "finding"] += " First mend the fit, whose verdict is bad."
    table = table.rename_axis("statistic")
    table.attrs["notes"] = [f"loo_pit is left out, since {obstacle}."] if obstacle else []
    if is_series or facts.scanned:
        how = (
            "one step ahead, given the real past"
            if is_series
            else "step by step, given the draw's states"
        )
        table.attrs["notes"].append(f"Each row is replicated {how}.")
    return table


def _groupings(bound: BoundModel, groups: Any, num_rows: int) -> dict[str, np.ndarray]:
    """What the user names; or the per-row arguments of labels or whole numbers that repeat."""
    values = bound.source.values
    if isinstance(groups, str):
        if groups not in values:
            raise DataError(
                f"groups= names {groups!r}, which the model does not take. Pass the column itself."
            )
        found = {groups: np.asarray(values[groups])}
    elif groups is not None:
        found = {str(getattr(groups, "name", None) or "group"): np.asarray(groups)}
    else:
        # Whether a row is censored depends on its outcome, so residuals must differ by that.
        flags = names(bound.structure.sites[bound.target].mask_from, "argument")
        observed = bound.structure.observed_arguments(bound.structure.sites) | flags
        columns = {
            name: np.asarray(value)
            for name, value in values.items()
            if name not in observed and np.shape(value) == (num_rows,)
            if is_text(value) or np.asarray(value).dtype.kind in "bi"
        }
        kept = [n for n, v in columns.items() if 2 <= len(pandas.unique(v)) <= num_rows / 2]
        kept.sort(key=lambda name: name not in bound.structure.dataflow.index_arguments)
        return {name: columns[name] for name in kept[:_MAX_GROUPINGS]}
    if (shape := next(iter(found.values())).shape) != (num_rows,):
        raise DataError(f"groups must hold one label for each of {num_rows} rows; got {shape}.")
    return found


def _beside_replicate(bound: BoundModel, inputs: Any, data: Batch, *, censored: bool) -> list[Any]:
    """The data, a replicate, and their mean and sd, (rows, coordinates); and each row's term."""
    point, key = inputs
    site = stepwise(sites_at_draw(bound, point, data)[bound.target])
    distribution = site.outcome[0]
    real = _completed(site, key, data.state(Censoring)) if censored else site.bounded_value[0]
    pair = [real, replicate(bound.target, site, key)]
    if isinstance(base := core(distribution), _CLASSES):
        pair = [jax.nn.one_hot(values, base.probs.shape[-1]) for values in pair]
        mean, variance = base.probs, base.probs * (1 - base.probs)
    else:
        mean, variance = _moments(distribution)
    arrays = jnp.broadcast_arrays(*pair, mean, jnp.sqrt(jnp.where(variance > 0, variance, 1.0)))
    term = jnp.atleast_1d(site.log_prob)
    term = term.reshape(len(term), -1).sum(axis=1)
    term = term if data.weights is None or data.weights.shape != term.shape else term * data.weights
    return [*(array.reshape(len(array), -1).astype(float) for array in arrays), term]


def _moments(distribution: Any) -> tuple[Any, Any]:
    """Any centre and scale give a valid check, since a replicate shares them; these a sharp one."""
    base = core(distribution)
    centre: Any = 0.0
    variance: Any = 1.0
    if hasattr(base, "loc") and hasattr(base, "scale"):
        centre, variance = base.loc, base.scale**2
    # NumPyro's moments also fail on parameters whose shapes merely broadcast.
    with suppress(NotImplementedError, ValueError):
        centre = jnp.where(jnp.isfinite(distribution.mean), distribution.mean, centre)
        variance = jnp.where(jnp.isfinite(distribution.variance), distribution.variance, variance)
    return centre, variance


def _completed(site: Site, key: Any, censoring: Censoring | None) -> Any:
    """The data with each censored value drawn within its bounds; at a bound if that is too rare."""
    value, lower, upper = site.bounded_value
    if censoring is not None:
        lower, upper = censoring
        value = jnp.where(site.mask, value, jnp.where(jnp.isfinite(lower), lower, upper))

    def attempt(found: Any, key: Any) -> tuple[Any, None]:
        drawn = site.outcome[0].sample(key).astype(float)
        return jnp.where((lower < drawn) & (drawn <= upper), drawn, found), None

    return jax.lax.scan(attempt, value.astype(float), jax.random.split(key, _NUM_TRIES))[0]


def _compared(pair: np.ndarray, discrepancy: Discrepancy) -> tuple[Any, ...]:
    """A row of the table, from (2, draws) real and replicated values; none if most are NaN."""
    defined = ~np.isnan(pair).any(axis=0)
    if defined.mean() < 0.5:
        return ()
    real, replicated = pair[:, defined]
    p_value = np.mean((replicated > real) + 0.5 * (replicated == real))
    return _row(np.median(real), np.median(replicated), p_value, discrepancy)


def _row(real: float, expected: float, p_value: float, discrepancy: Discrepancy) -> tuple[Any, ...]:
    is_high, is_low = p_value < THRESHOLD, p_value > 1 - THRESHOLD
    finding = discrepancy.high if is_high else discrepancy.low if is_low else ""
    return real, expected, p_value, bool(finding), finding


def _why_no_loo_pit(state: FitState, bound: BoundModel, is_number: bool, is_series: bool) -> str:
    if not is_number:
        return "it needs one uncensored number in each row"
    if bound.target not in bound.structure.row_sites or is_series:
        return "the model's rows cannot be left out one by one"
    if state.method == "prior" or len(state.draws.positions) < FEWEST_DRAWS:
        return f"it needs at least {FEWEST_DRAWS} draws from the posterior"
    if (verdict := state.diagnostics.verdict) != "ok":
        return f"the fit's verdict is {verdict!r}"
    return ""


def _loo_pit(signs: np.ndarray, terms: np.ndarray, random: np.random.Generator) -> tuple[Any, ...]:
    """The Kolmogorov-Smirnov distance of the rows' LOO-PIT values from uniform."""
    values, stable = [], []
    for sign, term in zip(signs.T, terms.T, strict=True):
        log_weights, _, is_stable = without_row(-term.astype(float))
        values.append(np.exp(log_weights) @ ((sign > 0) + random.random() * (sign == 0)))
        stable.append(is_stable)
    if np.mean(stable) < 0.95:
        return ()
    test = stats.kstest(values, "uniform")
    return _row(test.statistic, stats.kstwo.median(len(values)), test.pvalue, _PIT)
