"""A paper's claims, and the verdicts that their rules give on a chapter's results."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from IPython.display import Markdown, display

type Outcome = Literal["holds", "holds in part", "does not hold", "not seen at this scale", "not tested"]
type Finding = tuple[Outcome, str]  # the outcome and its evidence, in Markdown


class Claim(NamedTuple):
    """A claim of a paper. `rule` states in words what `test(results)` computes."""

    id: str
    statement: str
    rule: str
    test: Callable[[Any], Finding]


class Verdict(NamedTuple):
    """The result of testing a `Claim`."""

    id: str
    claim: str
    outcome: Outcome
    evidence: str
    rule: str

    @property
    def anchor(self) -> str:
        """The HTML id of the verdict in its chapter, such as `claim-l9`. The scoreboard links to it."""
        return "claim-" + re.sub(r"\W+", "-", self.id.lower())


def judge_conditions(*conditions: bool, at_paper_scale: bool = True) -> Outcome:
    """Return "holds" if all `conditions` are true, and "holds in part" if some are.

    If none is, the claim "does not hold", or is "not seen at this scale" if `at_paper_scale` is false:
    the networks or data sets were much smaller than the paper's.
    """
    if any(conditions):
        return "holds" if all(conditions) else "holds in part"
    return "does not hold" if at_paper_scale else "not seen at this scale"


def mark_untested(needs: str) -> Finding:
    """Return the finding of a run that is too small to test a claim. `needs` lists what a test requires."""
    return "not tested", f"A test needs {needs}."


def judge_claims(
    claims: Iterable[Claim], results: Any, testable: bool = True, needs: str = ""
) -> list[Verdict]:
    """Apply each claim's test to `results`. If `testable` is false, mark them all as untested instead."""
    return [
        Verdict(
            claim.id,
            claim.statement,
            *(claim.test(results) if testable else mark_untested(needs)),
            claim.rule,
        )
        for claim in claims
    ]


def verdicts(found: Sequence[Verdict]) -> None:
    """Display a chapter's verdicts. The book's scoreboard is built from this output's metadata."""
    text = "\n\n".join(
        f'<span id="{verdict.anchor}" class="claim"></span>**{verdict.id}. {verdict.claim}** '
        f"{format_badge(verdict.outcome)}\n\n{verdict.evidence}\n\n*Rule: {verdict.rule}*"
        for verdict in found
    )
    records = [verdict._asdict() | {"anchor": verdict.anchor} for verdict in found]
    display(Markdown(text), metadata={"ood": {"verdicts": records}})


def format_badge(outcome: str) -> str:
    """Return the HTML of a verdict's badge, which `book/_static/book.css` styles."""
    return f'<span class="verdict {outcome.replace(" ", "-")}">{outcome}</span>'
