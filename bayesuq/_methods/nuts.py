"""The No-U-Turn Sampler."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import DataError
from bayesuq._methods.base import Approximation
from bayesuq._methods.rewritten import Revise
from bayesuq._methods.sampling.hamiltonian import HamiltonianSampler
from bayesuq._methods.sampling.trajectories import HamiltonianKernel, no_u_turn
from bayesuq._model.bound import BoundModel

_MAX_SHARE_CUT_SHORT = 0.05


@dataclass(frozen=True, kw_only=True)
class NUTS(HamiltonianSampler):
    """The No-U-Turn Sampler (Hoffman and Gelman 2014), the reference for other methods.

    Warm-up learns the scales and strong correlations of the posterior, so data need no scaling.
    If trajectories diverge, sampling starts again with smaller steps.

    Attributes:
        num_draws: Draws kept from each chain.
        num_warmup: Transitions that each chain spends on tuning.
        num_chains: Chains, which start apart and run in parallel.
        target_accept: The mean acceptance rate for which the step size is tuned.
        max_tree_depth: A trajectory has fewer than `2 ** max_tree_depth` steps.
        temperature: Divides the whole log posterior of the constrained values, prior included.
        reparameterize: Whether warm-up chooses how far to centre each element of a hierarchy.
        marginalize: Whether to integrate out Gaussian effects, and to score the rows by sufficient
            statistics or merge identical ones. With both off, the model is sampled as written.

    Examples:
        >>> fitted = bq.fit(model, train, bq.NUTS(num_draws=2000))
        >>> fitted.draws["slope"].shape, fitted.diagnostics.verdict
        ((8000,), 'ok')
    """

    name: ClassVar[str] = "nuts"

    max_tree_depth: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.max_tree_depth, bool) or self.max_tree_depth not in range(1, 21):
            raise DataError(
                "NUTS's max_tree_depth must be a whole number from 1 to 20; "
                f"got {self.max_tree_depth!r}."
            )

    @property
    def _kernel(self) -> HamiltonianKernel:
        cap = int(self.max_tree_depth)
        # On a well whitened posterior, a fixed step would give every trajectory one length.
        return HamiltonianKernel(no_u_turn, cap, jitter=0.2, max_prolonged=2**cap // 8)

    def _sample(self, bound: BoundModel, key: np.ndarray, revise: Revise) -> Approximation:
        result, cap = super()._sample(bound, key, revise), int(self.max_tree_depth)
        depth = np.ceil(np.log2(result.sample_stats["n_steps"] + 1)).astype(int)
        at_cap = depth >= cap
        check = Check.at_most(
            "tree_depth",
            at_cap.mean(),
            _MAX_SHARE_CUT_SHORT,
            f"{at_cap.mean():.0%} of trajectories reached the tree depth cap of "
            f"{cap}, so the chains explore slowly. Raise max_tree_depth, or "
            "look for parameters that neither the data nor the prior pin down.",
        )
        statistics = {**result.sample_stats, "tree_depth": depth, "reached_max_treedepth": at_cap}
        return replace(result, sample_stats=statistics, checks=(*result.checks, check))
