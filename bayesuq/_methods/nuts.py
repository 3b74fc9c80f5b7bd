"""The No-U-Turn Sampler."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import DataError
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.sampling import hamiltonian
from bayesuq._methods.sampling.chains import Kernel, compile_chains
from bayesuq._methods.sampling.tempering import require_between
from bayesuq._methods.sampling.trajectories import no_u_turn
from bayesuq._model.bound import BoundModel
from bayesuq._model.problem import Problem, bound_model

_MAX_SHARE_CUT_SHORT = 0.05


@dataclass(frozen=True, kw_only=True)
class NUTS(Method):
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
    """

    name: ClassVar[str] = "nuts"

    num_draws: int = 1000
    num_warmup: int = 500
    num_chains: int = 4
    target_accept: float = 0.85
    max_tree_depth: int = 10
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, "target_accept", 0, 1)
        require_between(self, "temperature", 0)
        if isinstance(self.max_tree_depth, bool) or self.max_tree_depth not in range(1, 21):
            raise DataError(
                "NUTS's max_tree_depth must be a whole number from 1 to 20; "
                f"got {self.max_tree_depth!r}."
            )

    @property
    def _kernel(self) -> Kernel:
        cap = int(self.max_tree_depth)
        # On a well whitened posterior, a fixed step would give every trajectory one length.
        return Kernel(no_u_turn, cap, jitter=0.2, max_prolonged=2**cap // 8)

    def _compile_ahead(self, bound: BoundModel) -> None:
        compile_chains(bound, self._kernel)

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        cap = int(self.max_tree_depth)
        result = hamiltonian.sample(
            bound_model(problem),
            self._kernel,
            key,
            num_chains=self.num_chains,
            num_warmup=self.num_warmup,
            num_draws=self.num_draws,
            target_accept=self.target_accept,
            temperature=self.temperature,
        )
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
