"""The aleatoric and epistemic parts of the variance, from components pooled into draws."""

from collections.abc import Iterable, Iterator

import numpy as np


def over_replicates(
    blocks: Iterable[np.ndarray], replicates: int
) -> Iterator[tuple[np.ndarray, np.ndarray | float]]:
    """The mean and unbiased variance of each run of `replicates` components, a block at a time."""
    seen, origin, total, squares = 0, np.zeros(()), np.zeros(()), np.zeros(())
    for values in blocks:
        if replicates == 1:
            yield values, 0.0
            continue
        runs = values.reshape(-1, min(replicates, len(values)), *values.shape[1:])
        if not seen:
            origin = np.where(np.isfinite(runs[:, 0]), runs[:, 0], 0.0)
            total = squares = np.zeros(())
        gaps = runs - origin[:, None]
        seen += runs.shape[1]
        total, squares = total + gaps.sum(axis=1), squares + (gaps**2).sum(axis=1)
        if seen == replicates:
            yield origin + total / seen, (squares - total**2 / seen) / (seen - 1)
            seen = 0


def over_draws(blocks: Iterable[np.ndarray], variants: int, replicates: int) -> np.ndarray:
    """(draws, variants, ...) the mean of each variant's components."""
    with np.errstate(invalid="ignore"):
        values = np.concatenate([mean for mean, _ in over_replicates(blocks, replicates)])
        return values.reshape(-1, variants, *values.shape[1:])


def split_variance(
    blocks: Iterable[tuple[np.ndarray, np.ndarray]], replicates: int
) -> dict[str, np.ndarray]:
    """The base of total variance over blocks of component means and variances.

    Returns:
        `mean`, `variance`, `aleatoric_variance` and `epistemic_variance`, each (rows, ...).
    """
    with np.errstate(invalid="ignore", over="ignore"):
        noise, within, count = np.zeros(()), np.zeros(()), 0

        def means() -> Iterator[np.ndarray]:
            nonlocal noise
            for block, variances in blocks:
                noise = noise + variances.sum(axis=0)
                yield block

        # Sums are taken about the first draw, which keeps their digits far from zero.
        origin = total = squares = np.zeros(())
        for centres, spread in over_replicates(means(), replicates):
            if not count:
                origin = np.where(np.isfinite(centres[0]), centres[0], 0.0)
            gaps, count = centres - origin, count + len(centres)
            total = total + gaps.sum(axis=0)
            squares = squares + np.einsum("i...,i...->...", gaps, gaps)
            within = within + np.sum(spread, axis=0) if replicates > 1 else within
        mean, noise = origin + total / count, noise / (count * replicates)
        between = np.maximum(squares / count - (total / count) ** 2, 0)
        between = np.where(np.isinf(squares), np.inf, between)
        if replicates > 1:
            within = within / count
            # Averages of a few replicates differ by chance, which is not doubt about parameters.
            chance = np.minimum(between, within / replicates * (1 - 1 / count))
            noise = noise + within * (1 - 1 / replicates) + chance
            between = between - chance
    endless = np.isinf(mean)
    return {
        "mean": mean,
        "variance": np.where(endless, np.inf, noise + between),
        "aleatoric_variance": np.where(endless, np.inf, noise),
        "epistemic_variance": np.where(endless, np.inf, between),
    }


def balanced_draws(generator: np.random.Generator, draws: int, count: int) -> np.ndarray:
    """`count` draws in random order, none used twice before all have been used."""
    index = np.concatenate(
        [np.arange(count // draws * draws) % draws, generator.permutation(draws)]
    )
    return generator.permutation(index[:count])
