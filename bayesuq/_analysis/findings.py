"""One thing that is known of a model. Notes, refusals and `explain` are all made of these."""

from dataclasses import dataclass
from typing import Literal

from bayesuq._errors import UnsupportedModelError

Basis = Literal["proved", "tested", "guessed", "declared"]


@dataclass(frozen=True)
class Finding:
    """A claim about a model, with what it rests on.

    Attributes:
        subject: What it is about, such as `"rows"` or the name of a rewrite.
        claim: A clause, without a capital or a full stop.
        basis: `proved` from the model's traces; `tested` on numbers, which can miss a dependence;
            `guessed` from sizes and names; or `declared` by the user.
        remedy: What the user can do about it, without a full stop; empty if nothing is amiss.
    """

    subject: str
    claim: str
    basis: Basis = "proved"
    remedy: str = ""

    @property
    def reason(self) -> str:
        """The claim and the remedy, to end a sentence."""
        return f"{self.claim}. {self.remedy}." if self.remedy else f"{self.claim}."

    @property
    def note(self) -> str:
        return self.reason[0].upper() + self.reason[1:]

    def refusal(self, opening: str) -> UnsupportedModelError:
        """The error whose message is `opening`, such as "Cannot predict, since", and the reason."""
        return UnsupportedModelError(f"{opening} {self.reason}")


def listed(names: tuple[str, ...] | list[str]) -> str:
    *most, last = map(repr, names)
    return f"{', '.join(most)} and {last}" if most else last
