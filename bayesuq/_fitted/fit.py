"""`fit`: read the model and its data, run a method, and return a `Posterior`."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bayesuq._analysis.few_rows import few_rows
from bayesuq._analysis.rough_prior import compile_rough_prior
from bayesuq._analysis.starts import starting_from
from bayesuq._errors import DataError, InferenceWarning
from bayesuq._fitted.earlier_fit import start_positions
from bayesuq._fitted.posterior import Posterior, as_posterior
from bayesuq._methods.base import Method, prepared, working_model
from bayesuq._methods.density_checks import compile_checks
from bayesuq._methods.prior import without_target
from bayesuq._methods.problem import validate
from bayesuq._methods.registry import resolve_method
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.evaluation import compile_at_positions
from bayesuq._model.source import read_source
from bayesuq._posterior.draws import has_deterministic, kept_sites, site_values
from bayesuq._posterior.fitting import fit_bound
from bayesuq._rewriting.discrete import summed_out
from bayesuq._seeds import derive_key

_USUAL_DRAWS = 4000


def fit(
    model: Model,
    data: Any = None,
    method: str | Method = "nuts",
    *,
    seed: int = 0,
    start: Posterior | None = None,
    target: str | None = None,
    rows: str | Sequence[str] | None = None,
    weights: Any = None,
    dtype: Any = None,
    network: bool | None = None,
    coords: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Posterior:
    """Fit a NumPyro model, and check the result.

    Args:
        model: A plain NumPyro model.
        data: Its arguments by name, as a dict or a DataFrame. Other entries are ignored.
            A target that is `None` asks for the method `"prior"`.
        method: A method's name, or its settings, such as `bq.NUTS(num_draws=2000)`.
        seed: The same seed gives the same result.
        start: An earlier fit with the same latent sites, on any data. `"smc"` carries its draws to
            this posterior, and other methods take their starting points from them.
        target: The observed site to predict; needed only if the model has several.
        rows: The arguments that have an entry per row; found by probing the model if not given.
        weights: (rows,) multipliers of each row's log likelihood, or the name of such a column.
        dtype: `"float64"` or `"float32"`, which is faster on networks. By default float64, except
            for a network on a GPU.
        network: Whether to treat the model as a neural network, which changes methods' defaults.
            By default it is guessed, and a note says when the guess was yes.
        coords: Labels for the members of plates, by plate name, for summaries and ArviZ. A column
            of text or a pandas categorical that indexes a plate labels it by itself.
        progress: Whether to show progress bars; by default, in a terminal or a notebook.

    Raises:
        DataError: The data or a setting cannot be used.
        UnsupportedModelError: The model does something that the method cannot handle.
        InferenceError: The method found no posterior.

    Warns:
        InferenceWarning: The verdict is `"bad"`.

    Examples:
        >>> import bayesuq as bq, numpyro, numpyro.distributions as dist
        >>> def coin(heads):
        ...     chance = numpyro.sample("chance", dist.Beta(1, 1))
        ...     numpyro.sample("obs", dist.Bernoulli(chance), obs=heads)
        >>> posterior = bq.fit(coin, {"heads": [1, 1, 0, 1, 1, 1, 0, 1]})
        >>> print(posterior.diagnostics.verdict, posterior.draws["chance"].mean().round(1))
        ok 0.7
    """
    method = resolve_method(method)
    started = time.perf_counter()
    source = read_source(
        model,
        data,
        target=target,
        rows=rows,
        weights=weights,
        dtype=dtype,
        network=network,
        coords=coords,
    )
    source, method = without_target(source, method)
    key = derive_key(seed, method.name)
    bound = prepared(method, bind(source))
    working = None if method.name == "prior" else working_model(method, summed_out(bound))
    if working:
        _compile_ahead(method, summed_out(bound), working)
    try:
        validate(bound, working)
    except DataError:
        validate(bound)  # Its message does not count the padding among the bad rows.
        raise
    with starting_from(None if start is None else start_positions(start, bound, method)):
        state = fit_bound(bound, method, key, seed=seed, label=method.name, progress=progress)
    posterior = as_posterior(replace(state, seconds=time.perf_counter() - started))
    if posterior.diagnostics.verdict == "bad":
        reasons = " ".join(posterior.diagnostics.reasons)
        warnings.warn(f"Do not trust this {method.name} fit. {reasons}", InferenceWarning, 2)
    return posterior


def _compile_ahead(method: Method, given: BoundModel, bound: BoundModel) -> None:
    """Most of a small fit is compilation, and one program seldom keeps two cores busy."""
    method._compile_ahead(bound)  # noqa: SLF001 (a hook that is not public)
    few_rows(bound).density  # noqa: B018
    if not bound.treatment.train_stochastically:
        compile_rough_prior(bound)
    shown = given if has_deterministic(given) else bound
    compile_at_positions(shown, site_values, sites=kept_sites(shown, _USUAL_DRAWS))
    if bound.treatment.interpret_parameters and method._can_be_ok:  # noqa: SLF001
        compile_checks(bound)
