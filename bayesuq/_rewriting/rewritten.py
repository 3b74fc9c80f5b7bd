"""A model rewritten for a sampler, held against the original, and its draws mapped back."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bayesuq._analysis.starts import reference_position
from bayesuq._conditioning.precision import Sparsity
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size, in_model_coordinates
from bayesuq._rewriting.centring import non_centred
from bayesuq._rewriting.integrated import Integrated, without_effects
from bayesuq._rewriting.merged_rows import merged_rows, repeats_rows
from bayesuq._rewriting.opportunities import centrable, opportunities
from bayesuq._rewriting.sufficient import Regression, Statistics, sufficient_statistics, summarised
from bayesuq._seeds import derive_key, generator

_NUM_AUDITED = 4


class Rewritten(NamedTuple):
    """The same posterior in other coordinates or on less data, and a note for each change."""

    bound: BoundModel
    notes: tuple[str, ...]


class Compressed(NamedTuple):
    """A model whose gradient is cheaper. `finish` must be given it in its innermost coordinates."""

    bound: BoundModel
    summary: tuple[Regression, Statistics] | None = None
    notes: tuple[str, ...] = ()

    @property
    def work(self) -> int:
        """About how many numbers one evaluation of the density holds."""
        if self.summary is None:
            return data_size(self.bound)
        return self.bound.size + self.summary[0].sparsity.size * self.summary[0].sparsity.num_probes

    def finish(self, bound: BoundModel) -> BoundModel:
        return bound if self.summary is None else summarised(bound, *self.summary)


def may_rewrite(bound: BoundModel, *, reparameterize: bool, marginalize: bool) -> bool:
    """Whether `rewrite` is likely to find something. Nothing is compiled."""
    if bound.treatment.train_stochastically:
        return False
    if reparameterize and centrable(bound):
        return True
    return marginalize and (any(opportunities(bound)) or repeats_rows(bound))


def rewrite(original: BoundModel, *, reparameterize: bool, marginalize: bool) -> Rewritten | None:
    """The best rewriting that gives the original's density at a few points, if there is one."""
    if original.treatment.train_stochastically:
        return None
    for candidate in _candidates(original, reparameterize, marginalize):
        key = derive_key(0, "audit")
        points = generator(key).uniform(-1, 1, (_NUM_AUDITED, candidate.bound.size))
        # Unscaled inputs may overflow at all but the smallest.
        points *= np.geomspace(1, 1e-4, _NUM_AUDITED)[:, None]
        if lift(original, candidate.bound, points, key) is not None:
            return candidate
    return None


def compress(bound: BoundModel) -> Compressed:
    """Score the rows by sufficient statistics, or else merge identical ones, where that pays."""
    for regression in opportunities(bound).regressions if bound.dtype == np.float64 else ():
        if statistics := sufficient_statistics(bound, regression, reference_position(bound)):
            note = f"The rows of {regression.site!r} were scored by their sufficient statistics."
            return Compressed(bound, (regression, statistics), (note,))
    if merged := merged_rows(bound):
        note = f"The {bound.num_rows:,} rows were merged into {merged[1]:,} distinct ones."
        return Compressed(merged[0], None, (note,))
    return Compressed(bound)


def _candidates(bound: BoundModel, reparameterize: bool, marginalize: bool) -> Iterator[Rewritten]:
    compressed = compress(bound) if marginalize else Compressed(bound)
    # The effects' precision squares the problem's conditioning, which float32 cannot bear.
    integrates = marginalize and bound.dtype == np.float64
    for effects in (*(opportunities(bound).effects if integrates else ()), Sparsity()):
        moved, notes = compressed.bound, compressed.notes
        if reparameterize and (names := centrable(bound, effects.names)):
            moved = non_centred(moved, names)
            notes += (
                f"Warm-up chose how far to centre each element of {listed(names)} "
                "(reparameterize=False turns this off).",
            )
        moved = compressed.finish(moved)
        if effects.names:
            moved = without_effects(moved, Integrated, effects, compressed.work)
            notes += (
                f"The posterior is Gaussian in {listed(effects.names)}, given the other sites. "
                "These effects were integrated out, and drawn exactly afterwards "
                "(marginalize=False turns this off).",
            )
        if notes:
            yield Rewritten(moved, notes)


def listed(names: tuple[str, ...]) -> str:
    *most, last = map(repr, names)
    return f"{', '.join(most)} and {last}" if most else last


def lift(
    original: BoundModel, moved: BoundModel, positions: np.ndarray, key: np.ndarray
) -> np.ndarray | None:
    """Positions, (..., size), in the model's own coordinates; `None` if the densities differ.

    Effects that were integrated out are drawn, so this tests their conditional distribution too.
    """
    flat = positions.reshape(-1, moved.size)
    moved.density  # noqa: B018 (compiles beside the next program)
    lifted, excess = in_model_coordinates(moved, flat, key)
    audited = np.linspace(0, len(flat) - 1, min(len(flat), 4 * _NUM_AUDITED)).astype(int)
    claimed = np.array([moved.value_and_grad(flat[i])[0] - excess[i] for i in audited])
    actual = np.array([original.value_and_grad(lifted[i])[0] for i in audited])
    finite, rounding = np.isfinite(actual), np.finfo(original.dtype).eps ** 0.6
    agree = np.allclose(claimed[finite], actual[finite], rtol=rounding, atol=1e-3 + 1e3 * rounding)
    if not (agree and finite.any() and np.isfinite(lifted).all()):
        return None
    return lifted.reshape(*positions.shape[:-1], -1)
