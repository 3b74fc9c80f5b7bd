"""Checks, and the verdict that they add up to."""

from dataclasses import dataclass
from typing import Literal, Self

Verdict = Literal["ok", "unchecked", "bad"]


@dataclass(frozen=True)
class Check:
    """One figure held against its threshold.

    Attributes:
        name: A stable identifier, such as `"r_hat"`.
        value: The figure measured.
        threshold: The bound that it must keep.
        passed: Whether it does. NaN never passes.
        reason: What a failure means and what to do about it, with the figure.
        certifies: Whether passing is evidence that the draws follow the posterior. An optimiser
            that converged is no such evidence; chains that mixed are.

    Examples:
        >>> bq.Check("acceptance_rate", value=0.1, threshold=0.2, passed=False).passed
        False
        >>> [check.name for check in posterior.diagnostics.checks if not check.passed]
        []
    """

    name: str
    value: float
    threshold: float
    passed: bool
    reason: str = ""
    certifies: bool = False

    @classmethod
    def at_most(
        cls, name: str, value: float, threshold: float, reason: str, *, certifies: bool = False
    ) -> Self:
        """A check that passes when `value <= threshold`."""
        passed = bool(value <= threshold)
        return cls(
            name, float(value), float(threshold), passed, "" if passed else reason, certifies
        )

    @classmethod
    def at_least(
        cls, name: str, value: float, threshold: float, reason: str, *, certifies: bool = False
    ) -> Self:
        """A check that passes when `value >= threshold`."""
        passed = bool(value >= threshold)
        return cls(
            name, float(value), float(threshold), passed, "" if passed else reason, certifies
        )


@dataclass(frozen=True)
class Diagnostics:
    """Whether a fit can be trusted.

    Attributes:
        checks: Every check that was run.
        notes: What the method chose or changed by itself.
        prediction_checks: For chains that are not `ok`, the checks that bear on their predictions.

    Examples:
        >>> posterior.diagnostics.verdict
        'ok'
        >>> slow = bq.Check("ess_bulk", 35, 400, passed=False, reason="Take more draws.")
        >>> diagnostics = bq.Diagnostics(checks=(slow,))
        >>> print(diagnostics.verdict, *diagnostics.reasons)
        bad Take more draws.
    """

    checks: tuple[Check, ...] = ()
    notes: tuple[str, ...] = ()
    prediction_checks: tuple[Check, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """`"bad"` if a check failed, `"ok"` if the checks vouch for the draws, or `"unchecked"`."""
        if not all(check.passed for check in self.checks):
            return "bad"
        return "ok" if any(check.certifies for check in self.checks) else "unchecked"

    @property
    def prediction_verdict(self) -> Verdict:
        """As `verdict`, but for predictions alone, on which chains in mirror images agree."""
        return Diagnostics(self.prediction_checks or self.checks).verdict

    @property
    def reasons(self) -> list[str]:
        """Why the verdict is not `"ok"`, as sentences that say what to do."""
        if self.verdict == "unchecked":
            return [self._why_unchecked()]
        return [
            check.reason or f"{check.name} is {check.value:.3g}; its bound is {check.threshold:g}."
            for check in self.checks
            if not check.passed
        ]

    def _why_unchecked(self) -> str:
        if self.prediction_verdict == "ok":
            return (
                "The chains agree on predictions, but not on parameters, as is usual for a "
                "network. Use the predictions, and give single parameters no meaning."
            )
        if any(check.name == "r_hat" for check in self.checks):
            return "One chain cannot show that it has found the whole posterior. Raise num_chains."
        return (
            f"None of this fit's {len(self.checks)} checks can show that its draws follow the "
            "posterior. Compare it with a sampler, or judge it on held-out rows, with bq.compare."
        )
