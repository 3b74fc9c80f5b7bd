"""A mass matrix's directions from the effects' conditional precision, where draws are too few.

Crossed and nested factors trade against each other along a few soft directions. Among thousands of
effects a warm-up's draws cannot find those, and the Lanczos method on the Hessian can.
"""

from dataclasses import replace

import numpy as np

from bayesuq._analysis.gaussian_field import field_of
from bayesuq._methods.sampling.whitening import WIDE_RANK, WORTH_CORRECTING, Whitening
from bayesuq._model.bound import BoundModel

_FEWEST_EFFECTS = 512
_LANCZOS_STEPS = 250
_DIFFERENCE, _NOISE = 1e-4, 1e-6


def crossed_effects(bound: BoundModel) -> np.ndarray | None:
    """(size,) a mask of the Gaussian effects, if they are many and of several factors."""
    if bound.size <= _FEWEST_EFFECTS or bound.dtype != np.float64:
        return None
    sites = bound.structure.sites
    if not bound.treatment.interpret_parameters or any(sites[n].scanned for n in bound.layout):
        return None
    blocks = [bound.layout[name] for name in field_of(bound)]
    if len({block.shape for block in blocks if block.stop - block.start > 4}) < 2:
        return None
    is_effect = np.zeros(bound.size, bool)
    for block in blocks:
        is_effect[block.start : block.stop] = True
    return is_effect if is_effect.sum() > _FEWEST_EFFECTS else None


def with_curvature(
    whitening: Whitening, bound: BoundModel, is_effect: np.ndarray, position: np.ndarray
) -> Whitening:
    """With the directions that stand out at `position`, if the density is concave along all."""
    scale, slope = whitening.scale * is_effect, bound.value_and_grad(position)[1]
    basis, products = np.zeros((2, _LANCZOS_STEPS, bound.size))
    vector, random = np.zeros(bound.size), np.random.default_rng(0)
    for step in range(_LANCZOS_STEPS):
        # A balanced design repeats its eigenvalues, and only fresh noise finds each copy.
        vector = vector + _NOISE * is_effect * random.standard_normal(bound.size)
        for _ in range(2):
            vector = vector - basis[:step] @ vector @ basis[:step]
        basis[step] = vector / np.linalg.norm(vector)
        moved = bound.value_and_grad(position + _DIFFERENCE * scale * basis[step])[1]
        vector = products[step] = scale * (slope - moved) / _DIFFERENCE
    if not np.isfinite(products).all():
        return whitening
    curvatures, vectors = np.linalg.eigh(basis @ products.T)
    if not curvatures[0] > 0:
        return whitening
    gain = np.abs(np.log(curvatures)) / 2
    kept = np.argsort(-gain)[:WIDE_RANK]
    kept = kept[gain[kept] > np.log(WORTH_CORRECTING)]
    return replace(whitening, directions=vectors.T[kept] @ basis, stretch=curvatures[kept] ** -0.5)
