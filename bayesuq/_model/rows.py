"""Finding the rows by evidence: a few rows alone must score as they do among all the rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._errors import BayesuqError, UnsupportedModelError
from bayesuq._model.arguments import Arguments, is_numbers
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import fitted, this_step
from bayesuq._model.distributions import scorable, unwrap
from bayesuq._model.sites import Message, Site, bijection_of, per_row, run_model
from bayesuq._model.starts import reference_position
from bayesuq._model.targets import CoupledRows, why_no_rows

_MAX_CANDIDATES = 32
_NUM_SUBSETS = 12


@dataclass(frozen=True)
class IndependentRows:
    """How to present a model with other rows.

    Attributes:
        arrays: Arguments with an entry per row.
        counts: Arguments that hold the number of rows.
        plates: Plates over the rows.
        latents: Latent sites with an entry per row, each with the axis of its rows.
        rest_is_fixed: Whether priors and factors stay the same when rows are left out.
    """

    arrays: tuple[str, ...]
    counts: tuple[str, ...]
    plates: tuple[str, ...]
    latents: tuple[tuple[str, int], ...] = ()
    rest_is_fixed: bool = False

    def take(self, arguments: Arguments, indices: Any) -> Arguments:
        """The arguments for the rows at `indices`."""
        values = arguments.values
        taken = {name: values[name][indices] for name in self.arrays}
        return self.sized(arguments, taken, len(indices))

    def sized(self, arguments: Arguments, values: Mapping[str, Any], size: int) -> Arguments:
        """The arguments with new `values`, for `size` rows."""
        counts = dict.fromkeys(self.counts, size)
        return arguments.updated({**values, **counts}, dict.fromkeys(self.plates, size))


def changed_axes(stored: Sequence[int], wanted: Sequence[int], message: Message) -> list[int]:
    """The axes on which a latent's shape differs from the fit's, if its members are independent."""
    if message["infer"].get("_scan_current_index") is not None or stored == wanted:
        return []
    shape = message["fn"].shape(message["kwargs"]["sample_shape"])
    independent = len(shape) - unwrap(message["fn"])[0].event_dim
    axes = [axis for axis, (a, b) in enumerate(zip(stored, wanted, strict=False)) if a != b]
    if len(stored) != len(wanted) or max(axes) >= independent:
        raise UnsupportedModelError(
            f"Site {message['name']!r} changes shape with the data, from {tuple(stored)} to "
            f"{tuple(wanted)}, and its prior ties its elements together, so new ones cannot be "
            "drawn. Fit with all of its elements present."
        )
    return axes


def _sites_of_rows(
    bound: BoundModel, position: Any, arguments: Arguments, indices: Any, axes: dict[str, int]
) -> tuple[dict[str, Site], bool]:
    """Run the model on the training rows at `indices`, noting in `axes` the latents per row."""
    resized = []

    def latent(message: Message) -> Any:
        bijection, wanted = bijection_of(message)
        block = fitted(bound.layout, message)
        value = this_step(block.read(position), message)
        for axis in changed_axes(block.shape, wanted, message):
            if (block.shape[axis], wanted[axis]) == (bound.num_rows, len(indices)):
                axes[message["name"]] = axis
                value = jnp.take(value, indices, axis)
            else:
                resized.append(message["name"])
        return bijection(value)

    return run_model(bound.source.function, arguments, latent), bool(resized)


def _probe(bound: BoundModel, position: Any, arguments: Arguments, indices: Any) -> dict[str, Any]:
    """Everything that must not depend on which other rows are present."""
    axes: dict[str, int] = {}
    sites, resized = _sites_of_rows(bound, position, arguments, indices, axes)
    terms: dict[str, Any] = {"axes": {name: jnp.zeros(axis) for name, axis in axes.items()}}
    # The shapes of those empty arrays carry the axes out of the compiled code.
    terms["log_probs"] = {
        name: site.log_prob
        for name, site in sites.items()
        if site.role != "deterministic"
        and (name in bound.structure.row_sites or name in axes or not resized)
    }
    terms["values"] = {
        name: scorable(sites[name].distribution, sites[name].value)
        for name in bound.structure.row_sites
    }
    return terms


def row_structure(bound: BoundModel) -> IndependentRows | CoupledRows:
    """How the model treats its rows. It is found on first use, and in float64."""
    return bound.astype("float64").derived(_find_rows)


def independent_rows(
    bound: BoundModel, opening: str = "Cannot predict or score single rows, since"
) -> IndependentRows:
    """The model's rows, or a refusal that starts with `opening` if they are coupled."""
    rows = row_structure(bound)
    if isinstance(rows, CoupledRows):
        raise UnsupportedModelError(f"{opening} {rows.reason}.")
    return rows


def _find_rows(bound: BoundModel) -> IndependentRows | CoupledRows:
    if bound.num_rows is None:
        return why_no_rows(bound.structure)
    site, declared = bound.structure.row_sites[0], bound.source.rows
    if not next(_candidates(bound, declared)).arrays:
        reason = (
            f"site {site!r} has {bound.num_rows} rows and no argument has as "
            "many, so the model slices or reshapes its data. Pass one entry per row, with any "
            "lagged values as an argument of their own"
        )
        return CoupledRows("unknown", site, reason)
    failures = []
    for candidate in islice(_candidates(bound, declared), _MAX_CANDIDATES):
        try:
            found = _test(bound, candidate)
        except UnsupportedModelError:
            reason = "a latent site has an element per row, and its prior ties them together"
            found = CoupledRows("tied_latent", None, reason)
        except BayesuqError:
            raise
        except Exception as error:
            # A wrong guess breaks the model in whatever way its author's code happens to.
            reason = f"it fails on a subset of them ({next(iter(str(error).splitlines()), '')})"
            found = CoupledRows("unknown", None, reason)
        if isinstance(found, IndependentRows):
            return found
        failures.append(found)
    return replace(
        failures[0],
        reason=f"the model couples its rows: {failures[0].reason}. Standardising or indexing by "
        "position inside the model, a Gaussian process and a recursion over rows all do this. "
        "Prepare such inputs outside the model, with the training rows' statistics, and pass them "
        "in as arguments",
    )


def _candidates(bound: BoundModel, declared: Sequence[str] | None) -> Iterator[IndependentRows]:
    """Guesses, starting from everything that has the rows' length."""
    size, values = bound.num_rows, bound.arguments.values
    sites = bound.structure.sites
    arrays = [n for n, value in values.items() if is_numbers(value) and value.shape[:1] == (size,)]
    counts = [n for n, value in values.items() if type(value) is int and value == size]
    observed = bound.structure.observed_arguments(bound.structure.row_sites)
    optional = counts + [name for name in arrays if name not in observed]
    if declared is not None:
        arrays = [name for name in arrays if name in declared or name in observed]
        optional = [name for name in counts if name not in declared]

    def plates_around(site_names: Sequence[str]) -> tuple[str, ...]:
        plates = {p: n for name in site_names for p, n in sites[name].plates.items()}
        return tuple(plate for plate, length in plates.items() if length == size)

    plate_choices = dict.fromkeys(
        [plates_around(list(sites)), plates_around(bound.structure.row_sites), ()]
    )
    for num_dropped in range(len(optional) + 1):
        for dropped in combinations(optional, num_dropped):
            for plates in plate_choices:
                yield IndependentRows(
                    tuple(name for name in arrays if name not in dropped),
                    tuple(name for name in counts if name not in dropped),
                    plates,
                )


def _test(bound: BoundModel, rows: IndependentRows) -> IndependentRows | CoupledRows:
    size, arguments = bound.num_rows or 0, bound.arguments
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
        return bound.compile(_probe, *inputs, quick=True).numpy(*inputs)

    rest_is_fixed, axes = True, {}
    # At several scales, since unscaled inputs can saturate a link.
    for position in (reference_position(bound) * scale for scale in (1, 1e-2, 1e-5)):
        whole = evaluate(position, arguments, np.arange(size))
        for indices in subsets:
            part = evaluate(position, rows.take(arguments, indices), indices)
            axes = {name: len(marker) for name, marker in part["axes"].items()}
            for name, log_prob in whole["log_probs"].items():
                if name in bound.structure.row_sites:
                    expected = per_row(log_prob, size)[indices]
                    same = agree(bound, per_row(part["log_probs"][name], subset_size), expected)
                    if not (
                        same and agree(bound, part["values"][name], whole["values"][name][indices])
                    ):
                        reason = (
                            f"site {name!r} scores a row differently when other rows are absent"
                        )
                        return CoupledRows("statistic", name, reason)
                elif name in axes:
                    if not agree(
                        bound, part["log_probs"][name], log_prob.take(indices, axes[name])
                    ):
                        reason = f"the prior of a row's {name!r} depends on other rows"
                        return CoupledRows("tied_latent", name, reason)
                else:
                    rest_is_fixed &= agree(bound, part["log_probs"].get(name, np.nan), log_prob)
    return replace(rows, latents=tuple(axes.items()), rest_is_fixed=rest_is_fixed)


def agree(bound: BoundModel, actual: Any, expected: Any) -> bool:
    """Equal but for rounding. Tightly so, since log densities far from the mode are huge."""
    tolerance = 1e-4 if bound.structure.uses_float32 else 1e-10
    return np.shape(actual) == np.shape(expected) and np.allclose(
        actual, expected, rtol=tolerance, atol=10 * tolerance, equal_nan=True
    )
