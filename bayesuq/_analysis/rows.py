"""Whether rows are independent: shown from the model's traces, then tried on a few rows."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.few_rows import few_rows, rows_at_once
from bayesuq._analysis.row_traces import RowAnalysis, RowArguments, row_analysis
from bayesuq._analysis.starts import reference_position
from bayesuq._errors import UnsupportedModelError
from bayesuq._families.wrappers import scorable
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel, layer_names
from bayesuq._model.coordinates import fitted, this_step
from bayesuq._model.sites import Message, bijection_of, per_row, run_model
from bayesuq._model.targets import CoupledRows, refuse_no_target, series_site, why_no_rows
from bayesuq._model.unsampled import KEY_TAG

_NUM_SUBSETS = 6
_IN_ORDER = "For the rows that follow the training rows, use forecast"
# For each way to read other rows, worst first: the kind of coupling, and what to say of a site.
_COUPLINGS: dict[str, tuple[Any, str]] = {
    "recursion": ("scan", f"comes from a loop over the rows, so their order matters. {_IN_ORDER}"),
    "tied": ("tied_latent", f"is, or reads, a latent tied across rows. {_IN_ORDER}"),
    "position": ("unknown", f"depends on where each row stands among the others. {_IN_ORDER}"),
    "mixing": ("unknown", f"reads other rows, through {{}}. {_IN_ORDER}"),
    "length": ("unknown", "depends on the number of rows. Pass that as a float, a fixed setting"),
    "unknown": ("unknown", "passes its rows through {}, which may mix them. Apply it by jax.vmap"),
    "process": ("joint", "is, or reads, a Gaussian process over the rows. Use a basis expansion"),
    "statistic": (
        "statistic",
        "reads a statistic of the rows, such as their mean or their number. Compute it outside "
        "the model, and pass it in",
    ),
}  # fmt: skip


@dataclass(frozen=True)
class IndependentRows(RowArguments):
    """Rows that each read only their own entries.

    Attributes:
        latents: Latent sites with an entry per row, each with the axis of its rows.
        rest_is_fixed: Whether priors and factors stay the same when rows are left out.
        is_shown: Whether traces show the independence. If NumPy or a callback reads the rows,
            no trace can, and it is only known that no subset of them contradicted it.
    """

    latents: tuple[tuple[str, int], ...] = ()
    rest_is_fixed: bool = False
    is_shown: bool = False


def row_structure(bound: BoundModel) -> IndependentRows | CoupledRows:
    """How the model treats its rows. It is found on first use, and in float64."""
    return bound.astype("float64").derived(_find_rows)


def independent_rows(
    bound: BoundModel, opening: str = "Cannot predict or score single rows, since"
) -> IndependentRows:
    """The model's rows, or a refusal that starts with `opening` if they are coupled."""
    rows = row_structure(bound)
    if isinstance(rows, CoupledRows):
        if bound.source.mode is None and (layers := layer_names(bound, "normalisation")):
            raise UnsupportedModelError(
                f"{opening} {layers} normalises each row by the others in its batch. Train with "
                "map, deep_ensemble or swag, or wrap the trained module in bq.Network."
            )
        raise UnsupportedModelError(f"{opening} {rows.reason}.")
    return rows


def analysed_rows(bound: BoundModel) -> RowAnalysis:
    """What is known of the rows of the site to predict, coupled or not; or a refusal."""
    if not (bound.structure.target or series_site(bound.structure)):
        refuse_no_target(bound.structure)
    analysis = row_analysis(bound)
    if isinstance(analysis, CoupledRows):
        raise UnsupportedModelError(f"Cannot predict, since {analysis.reason}.")
    return analysis


def coupling_of(analysis: RowAnalysis) -> CoupledRows | None:
    """The worst way in which a site of the rows reads other rows, if any does."""
    for cause, (kind, text) in _COUPLINGS.items():
        for site, origins in analysis.causes.items():
            if found := sorted(origin.name for origin in origins if origin.kind == cause):
                reason = f"the model couples its rows: site {site!r} {text.format(found[0])}"
                return CoupledRows(kind, site, reason)
    return None


def _find_rows(bound: BoundModel) -> IndependentRows | CoupledRows:
    analysis = row_analysis(bound) if bound.num_rows else why_no_rows(bound.structure)
    if isinstance(analysis, CoupledRows):
        return analysis
    if coupled := coupling_of(analysis) or _second_opinion(bound, analysis):
        return coupled
    rest = [flow for name, flow in analysis.sites.items() if name not in analysis.causes]
    rows = analysis.rows
    return IndependentRows(
        rows.arrays,
        rows.counts,
        rows.plates,
        analysis.latents,
        rest_is_fixed=not any(flow.origins or flow.axes for flow in rest),
        is_shown=not analysis.kinds and set(rows.arrays) <= set(bound.arguments.arrays),
    )


def _row_terms(
    bound: BoundModel,
    position: Any,
    arguments: Arguments,
    indices: Any,
    *,
    latents: tuple[tuple[str, int], ...],
) -> dict[str, Any]:
    """For the training rows at `indices`, all that must not depend on which others are present."""
    axes = dict(latents)

    def latent(message: Message) -> Any:
        name = message["name"]
        value = this_step(fitted(bound.layout, message).read(position), message)
        value = jnp.take(value, indices, axes[name]) if name in axes else value
        return bijection_of(message)[0](value)

    sites = run_model(bound.source.function, arguments, latent)
    terms = {name: [jnp.moveaxis(sites[name].log_prob, axis, 0)] for name, axis in latents}
    for name in bound.structure.row_sites:
        site = sites[name]
        terms[name] = [
            per_row(site.log_prob, len(indices)),
            scorable(site.distribution, site.value),
        ]
    return terms


def _second_opinion(bound: BoundModel, analysis: RowAnalysis) -> CoupledRows | None:
    """Finds what traces cannot: NumPy's work, a callback's, or a Python branch on the size."""
    rows, arguments = analysis.rows, few_rows(bound).data.arguments
    size = analysis.size if few_rows(bound) is bound else rows_at_once(bound)
    arguments = bound.arguments if size == analysis.size else jax.device_get(arguments)
    if KEY_TAG in bound.structure.unsampled:
        arguments = replace(arguments, static=replace(arguments.static, without_noise=True))
    rng = np.random.default_rng(0)
    subset_size = 5 if size != 5 else 4
    # Each subset of an untraced array needs a compilation of its own.
    is_traced = set(rows.arrays) <= set(arguments.arrays)
    # A single row, repeated, moves any minimum or maximum that a random subset may leave alone.
    subsets = [
        rng.choice(size, subset_size, replace=size < subset_size)
        if number % 2 == 0
        else np.full(subset_size, rng.integers(size))
        for number in range(_NUM_SUBSETS if is_traced else 3)
    ]

    def evaluate(position: np.ndarray, arguments: Arguments, indices: np.ndarray) -> Any:
        inputs = (position, arguments, indices)
        program = bound.compile(_row_terms, *inputs, quick=True, latents=analysis.latents)
        return program.numpy(*inputs)

    for position in trial_positions(bound):
        whole = evaluate(position, arguments, np.arange(size))
        for indices in subsets:
            try:
                part = evaluate(position, rows.take(arguments, indices), indices)
            except Exception as error:
                problem = next(iter(str(error).splitlines()), "")
                return CoupledRows("unknown", None, f"the model fails on a few rows ({problem})")
            for name, terms in whole.items():
                pairs = zip(part[name], terms, strict=True)
                if not all(agree(bound, few, every[indices]) for few, every in pairs):
                    reason = (
                        f"the model couples its rows: site {name!r} scores a row differently when "
                        "other rows are absent. Compute such inputs outside the model"
                    )
                    return CoupledRows("statistic", name, reason)
    return None


def trial_positions(bound: BoundModel) -> list[np.ndarray]:
    """Positions at several scales, since unscaled inputs can saturate a link."""
    return [reference_position(bound) * scale for scale in (1, 1e-2, 1e-5)]


def agree(bound: BoundModel, actual: Any, expected: Any) -> bool:
    """Equal but for rounding. Tightly so, since log densities far from the mode are huge."""
    tolerance = 1e-4 if bound.structure.uses_float32 else 1e-10
    return np.shape(actual) == np.shape(expected) and np.allclose(
        actual, expected, rtol=tolerance, atol=10 * tolerance, equal_nan=True
    )
