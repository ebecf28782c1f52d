"""One thing that went wrong in a run, and how it is shown."""

import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

_MOST_SITES, _WIDTH = 6, 116


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What went wrong, where, from when, on what evidence, and what to try.

    Attributes:
        finding: The cause, in a sentence.
        cause: Its fixed name, such as gradient_underflow.
        sites: Where, the worst first: a layer and a role, or a parameter and what the optimizer keeps of it.
        step: The first measured step that shows it, if the record tells.
        evidence: The figures that show it.
        overrides: To be added at the end of the run's command line.
        advice: What those do, and what else might be tried.
        location: The run's folder, or its place in W&B.
        addresses: The `path`, `role`, `parameter`, `tag` and `codec` of each site, as in `load_sites`.
    """

    finding: str
    cause: str
    sites: list[str] = field(default_factory=list)
    step: int | None = None
    evidence: str
    overrides: list[str] = field(default_factory=list)
    advice: str = ""
    location: str
    addresses: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def plain(self) -> dict[str, Any]:
        """Its fields, for JSON."""
        return asdict(self)

    def details(self) -> dict[str, str]:
        """What follows the sentence, under short headings."""
        more = f", and {len(self.sites) - _MOST_SITES} more" * (len(self.sites) > _MOST_SITES)
        details = {
            "Where": ", ".join(self.sites[:_MOST_SITES]) + more,
            "From": "" if self.step is None else f"step {self.step}",
            "Evidence": self.evidence,
            "Try": shlex.join(self.overrides),
            "Note": self.advice,
        }
        return {heading: text for heading, text in details.items() if text}

    def __str__(self) -> str:
        lines = [self.finding]
        for heading, text in self.details().items():
            lead = f"  {heading + ':':<10}"
            if heading == "Try":  # one line, to be pasted
                lines.append(lead + text)
            else:
                options: Any = {"break_on_hyphens": False, "break_long_words": False}
                lines += textwrap.wrap(text, _WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead), **options)
        return "\n".join(lines)


def numbered(findings: Sequence[Finding]) -> str:
    """Several findings, one under the other."""
    return "\n\n".join(f"{number}. {finding}" for number, finding in enumerate(findings, 1))


def percent(share: float) -> str:
    """A share, which never passes for none or for all unless it is."""
    if 0.999 <= share < 1:
        return "over 99.9%"
    return f"{100 * share:.3g}%" if share >= 0.1 else f"{100 * share:.2g}%"
