"""Find modes, or say why there is none."""

from dataclasses import dataclass

import numpy as np

from bayesuq._analysis.starts import initial_positions
from bayesuq._methods.optimising.bfgs import cross_kinks, limited_memory
from bayesuq._methods.optimising.newton import Optima, Status, newton
from bayesuq._methods.optimising.objective import DifferencedObjective, Loss, Objective, site_at
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size

# Up to this many parameters an eigendecomposition at every step is cheap.
NEWTON_LIMIT = 500
_NEWTON_STEPS = 300
_LIMITED_MEMORY_STEPS = 10_000
_MAX_STARTS = 6
# On data of up to this many numbers, further starts cost little beside compilation.
_CHEAP_DATA = 1_000_000
_SCOUTS = 16
_HOPELESS_STEPS = 15
# A local optimum this many nats worse than another holds no mass worth a member.
_NEGLIGIBLE = 20.0

_REASONS = {
    Status.FLAT: (
        "There is no single finite mode: the density levels off along '{site}', so the data do not "
        "determine it or its best value is at the edge of its support. Give it a proper or tighter "
        "prior, or use nuts."
    ),
    Status.STALLED: (
        "The optimiser stopped short of a mode while '{site}' was still moving: the density may "
        "grow without end, jump, or end abruptly there. Raise num_steps, or use nuts."
    ),
    Status.UNBOUNDED: (
        "There is no finite mode: the density grows without end along '{site}', as it does when "
        "the scale of a hierarchy or of the noise can shrink to zero. Use nuts."
    ),
    Status.UNDEFINED: (
        "The loss turns NaN where the optimiser has to go, along '{site}'. Check the model for a "
        "log, a square root or a division that can leave its domain."
    ),
}


@dataclass(frozen=True, eq=False)
class Mode:
    """The best point found.

    Attributes:
        position: (size,) unconstrained, float64.
        log_density: The maximised terms of the log density there.
        precision: (size, size) negative Hessian, positive definite. None where it is not, for a
            network, and past `NEWTON_LIMIT` parameters.
        converged: Whether the point is a strict local mode.
        reason: If not, why, and what to do.
        status: The same, for programs.
        rivals: Where other starts converged, unless that is far worse; maybe the same point.
    """

    position: np.ndarray
    log_density: float
    precision: np.ndarray | None
    converged: bool
    reason: str = ""
    status: Status = Status.CONVERGED
    rivals: tuple[np.ndarray, ...] = ()


def explain(bound: BoundModel, optima: Optima, member: int) -> str:
    """Why a member's search failed, and what to do; empty if it did not."""
    reason = _REASONS.get(Status(optima.status[member]), "")
    is_hierarchy = any(bound.structure.sites[name].parents for name in bound.layout)
    if is_hierarchy and optima.status[member] != Status.UNDEFINED:
        reason = reason.replace("se nuts.", "se nested_laplace (for Gaussian effects) or nuts.")
    return reason.format(site=site_at(bound, optima.culprits[member]))


def minimise(
    objective: Objective,
    starts: np.ndarray,
    index: np.ndarray,
    num_steps: int | None = None,
    *,
    kinks: bool = True,
) -> Optima:
    """Minimise the losses of the members `index` from `starts` (n, size)."""
    if objective.bound.size > NEWTON_LIMIT:
        optima = Optima.empty(*starts.shape)
        for row, member in enumerate(index):
            found = limited_memory(
                objective, starts[row], member, num_steps or _LIMITED_MEMORY_STEPS
            )
            optima.put(np.array([row]), found, slice(None))
        return optima
    optima = newton(objective, starts, index, num_steps or _NEWTON_STEPS)
    failures = 0
    for row in np.flatnonzero(optima.status == Status.STALLED).tolist() if kinks else ():
        found = cross_kinks(objective, optima.positions[row], index[row])
        optima.put(np.array([row]), found, slice(None))
        # Where kinks are not the trouble, a thousand members need not each find that out.
        failures = 0 if found.status[0] == Status.CONVERGED else failures + 1
        if failures == 5:
            break
    return optima


def search(
    bound: BoundModel,
    key: np.ndarray,
    loss: Loss,
    num_steps: int | None = None,
    *,
    thorough: bool = False,
) -> Mode:
    """The best mode from several starts. Unless `thorough`, they stop once two agree on it."""
    bound = bound.astype("float64")
    is_differenced = loss == Loss() and not bound.coordinates.has_second_derivatives
    objective = DifferencedObjective(bound) if is_differenced else Objective(bound, loss)
    only = np.zeros(1, int)
    starts = initial_positions(bound, key, _MAX_STARTS if bound.size <= 200 else 2)
    results: list[Optima] = []
    agreed = False
    for start in starts:
        results.append(minimise(objective, start[None], only, num_steps, kinks=not agreed))
        results.sort(key=lambda result: (max(result.status[0], Status.FLAT), result.losses[0]))
        best, *others = results
        if (
            others
            and others[0].status[0] <= Status.FLAT
            and abs(others[0].losses[0] - best.losses[0]) < 1e-3
        ):
            agreed = True
        if agreed and not (thorough and data_size(bound) <= _CHEAP_DATA):
            break
    precision = None
    if bound.size <= NEWTON_LIMIT:
        hessian = objective.hessians(best.positions, only)[0]
        precision = hessian if is_positive_definite(hessian) else None
    reason = explain(bound, best, 0)
    status = Status(best.status[0])
    lowest = float(best.losses[0])
    rivals = tuple(
        other.positions[0]
        for other in others
        if other.status[0] == Status.CONVERGED and other.losses[0] < lowest + _NEGLIGIBLE
    )
    return Mode(best.positions[0], -lowest, precision, not reason, reason, status, rivals)


def is_positive_definite(matrix: np.ndarray) -> bool:
    """Whether it is so by more than rounding, in any units."""
    if not np.isfinite(matrix).all():
        return False
    try:
        return bool((np.diag(np.linalg.cholesky(matrix)) ** 2 > 1e-14 * np.diag(matrix)).all())
    except np.linalg.LinAlgError:
        return False


def finite_starts(objective: Objective, draws: np.ndarray, safe: np.ndarray) -> np.ndarray:
    """Prior draws (members, size), pulled towards a safe position where the loss overflows."""
    starts, index = np.where(np.isfinite(draws), draws, safe), np.arange(len(draws))
    for shrink in (*[0.3] * 12, 0.0):
        index = index[~(objective.evaluate(starts[index], index)[0] < 1e30)]
        if not len(index):
            break
        starts[index] = safe + shrink * (starts[index] - safe)
    return starts


def minimise_members(
    objective: Objective, draws: np.ndarray, safe: np.ndarray, num_steps: int | None
) -> Optima:
    """Minimise every member's loss from its prior draw, unless that is shown not to matter.

    All members also start from one good optimum. That is several times faster, and it rescues
    those whose draw from a vague prior leads to a dead end, such as noise that explains everything.
    """
    index, starts = np.arange(len(draws)), finite_starts(objective, draws, safe)
    scouts, others = index[:_SCOUTS], index[_SCOUTS:]
    scouted = minimise(objective, starts[scouts], scouts, num_steps)
    converged = np.flatnonzero(scouted.status == Status.CONVERGED)
    if len(converged):
        # One member's loss ranks the optima, since each member's own has its own offset.
        ranks = objective.evaluate(scouted.positions[converged], np.zeros_like(converged))[0]
        safe = scouted.positions[converged[np.nan_to_num(ranks, nan=np.inf).argmin()]]
    elif scouted.status.min() > Status.FLAT:
        # The verdict is already bad, so the others get no long search for a mode that is not there.
        optima = Optima.empty(*starts.shape)
        optima.put(scouts, scouted, slice(None))
        if len(others):
            optima.put(
                others,
                minimise(objective, starts[others], others, _HOPELESS_STEPS, kinks=False),
                slice(None),
            )
        return optima
    optima = minimise(objective, np.tile(safe, (len(index), 1)), index, num_steps)

    def prefer(found: Optima, members: np.ndarray) -> bool:
        """Keep the optima from members' own draws, and say whether any lies elsewhere."""
        status, near = optima.status[members], found.losses < optima.losses[members] + _NEGLIGIBLE
        kept = (found.status < status) | ((found.status == status) & near)
        gaps = np.abs(found.positions - optima.positions[members])[kept]
        optima.put(members[kept], found, kept)
        return bool((gaps > 0.05 * optima.positions.std(axis=0)).any())

    if prefer(scouted, scouts) and len(others):
        prefer(minimise(objective, starts[others], others, num_steps), others)
    return optima
