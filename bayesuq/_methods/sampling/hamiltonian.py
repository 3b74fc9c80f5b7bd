"""What the Hamiltonian samplers share: their settings, their run and their checks."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.base import Approximation
from bayesuq._methods.rewritten import Revise, RewritingSampler, thinned, thinned_if_slow
from bayesuq._methods.sampling.chains import Chain, Chains
from bayesuq._methods.sampling.hamiltonian_tuning import WarmUp
from bayesuq._methods.sampling.initial_chains import earlier_window, scattered_chains
from bayesuq._methods.sampling.longer_runs import lengthening, lengthening_notes
from bayesuq._methods.sampling.tails import tail_checks
from bayesuq._methods.sampling.temperature import require_between, temperature_notes
from bayesuq._methods.sampling.trajectories import HamiltonianControls, HamiltonianKernel
from bayesuq._methods.sampling.whitening import Whitening
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._seeds import derive_key

_MAX_HALVINGS = 4
_MIN_BFMI = 0.3


@dataclass(frozen=True, kw_only=True)
class HamiltonianSampler(RewritingSampler):
    """The settings of `NUTS`, which documents them, and of `HMC`."""

    num_draws: int = 1000
    num_warmup: int = 500
    num_chains: int = 4
    target_accept: float = 0.85

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, "target_accept", 0, 1)
        require_between(self, "temperature", 0)

    @property
    @abstractmethod
    def _kernel(self) -> HamiltonianKernel: ...

    def _compile_ahead(self, bound: BoundModel) -> None:
        if self._may_rewrite(bound):
            return
        ones = np.ones(bound.size)
        example = Chain(ones, Whitening.diagonal(ones), derive_key(0))
        Chains(bound, self._kernel, self.temperature, [example]).prepare()

    def _sample(self, bound: BoundModel, key: np.ndarray, revise: Revise) -> Approximation:
        """Warm up, then draw; after a divergence, halve the step size and draw afresh."""
        members = scattered_chains(bound, key, self.num_chains, self.temperature)
        chains = Chains(bound, self._kernel, self.temperature, members)
        settling = self.num_warmup // 5
        with bar("warm-up", self.num_chains * self.num_warmup) as progress:
            warm_up = WarmUp(chains, self.target_accept, progress, revise)
            if self.temperature == 1 and (earlier := earlier_window(bound, key, self.num_chains)):
                warm_up.resume(earlier, self.num_warmup - settling)
            else:
                warm_up.adapt(self.num_warmup - settling)
            min_states = min(warm_up.settle(settling), self._kernel.max_prolonged)
        diverged_at: list[np.ndarray] = []
        for halvings in range(_MAX_HALVINGS + 1):
            until = "diverging" if halvings < _MAX_HALVINGS else None
            controls = HamiltonianControls(
                min_states=min(min_states * 2**halvings, self._kernel.max_prolonged)
            )
            with bar("sampling", self.num_chains * self.num_draws) as progress:
                trace = chains.advance(self.num_draws, controls, progress, until=until)
            first, trace = trace, thinned_if_slow(chains, trace, controls)
            factor = 1
            may_run_on = trace is first and bound.treatment.interpret_parameters
            if may_run_on and not trace.statistics["diverging"].any():
                steps = trace.statistics["n_steps"].sum()
                if (factor := lengthening(chains.bound, trace.positions, steps)) > 1:
                    trace = thinned(chains, trace, controls, factor)
            if not (until and trace.statistics[until].any()):
                break
            diverged_at.extend(trace.positions[trace.statistics[until] > 0])
            for chain in members:
                chain.step_size /= 2
        notes = [*temperature_notes(self.temperature), *warm_up.notes]
        notes += lengthening_notes(factor)
        if min_states:
            notes.append(
                "Some parameters moved slowly, so short trajectories ran on past a U-turn."
            )
        if halvings:
            notes.append(
                "Trajectories diverged, so sampling restarted with steps "
                f"{2**halvings} times smaller."
            )
        statistics = trace.statistics
        statistics["diverging"] = statistics["diverging"].astype(bool)
        statistics["n_steps"] = statistics["n_steps"].astype(int)
        tails = tail_checks(
            chains.bound, self.temperature, trace.positions, statistics["lp"], diverged_at
        )
        rank = max(len(chain.whitening.stretch) for chain in members)
        return Approximation(
            trace.positions,
            markov=True,
            sample_stats=statistics,
            abandoned=chains.abandoned,
            checks=(*_checks(statistics), *tails),
            notes=tuple(notes),
            info={"metric_rank": rank, "temperature": self.temperature},
        )


def _checks(statistics: dict[str, np.ndarray]) -> tuple[Check, ...]:
    count, energy = statistics["diverging"].sum(), statistics["energy"]
    divergences = Check.at_most(
        "divergences",
        count,
        0,
        f"{count} of {energy.size} trajectories diverged even with smaller steps, so part of the "
        "posterior may be missed. Reparameterise: write hierarchies non-centred, and give "
        "bounded quantities a distribution with that support.",
    )
    if energy.shape[1] < 2:
        return (divergences,)
    with np.errstate(all="ignore"):
        bfmi = np.min(np.mean(np.diff(energy) ** 2, axis=1) / energy.var(axis=1))
    reason = (
        f"E-BFMI is {bfmi:.2f}, below {_MIN_BFMI}: the chains move slowly between energy levels "
        "and may miss the tails. Write hierarchies non-centred, or use lighter-tailed priors."
    )
    return divergences, Check.at_least("e_bfmi", bfmi, _MIN_BFMI, reason)
