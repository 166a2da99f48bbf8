"""The top of every audit's page: the claim beside the bound."""

from collections.abc import Sequence

from dpzv.report import markup
from dpzv.report.markup import Html
from dpzv.report.wording import Tree

_READING = (
    "ε limits how much anyone can learn about one record: smaller is more private. To test it, the "
    "audit plants records whose secrets are coin flips, called canaries, and guesses the coins "
    "from what training releases. Under a small ε, little more than half of the guesses can be "
    "right, so the number of right ones gives a figure that the true ε must at least reach."
)


def verdict_section(audit: Tree, notes: Sequence[str] = ()) -> Html:
    """From the fields of `experiments.audit.verdict`. `notes` follow the table of bounds."""
    claimed, lower = audit["epsilon_claimed"], audit["epsilon_lower_bound"]
    first, *rest = audit["statement"]
    loud = audit["verdict"] == "exceeded" or claimed is None
    cards = [
        ("Claimed", "no ε" if claimed is None else f"ε = {claimed:.4g}", f"δ = {audit['delta']:g}"),
        (
            "Measured",
            "nothing" if lower is None else f"ε ≥ {lower:.3f}",
            f"with {_percent(audit['confidence'])} confidence" * (lower is not None),
        ),
        (
            "Verdict",
            audit["verdict"],
            "whether the bound is above the claim" * (claimed is not None),
        ),
    ]
    return markup.section(
        "Does the claim stand?",
        markup.alarm(first) if loud else markup.tag("p", first, css="finding"),
        *(markup.tag("p", line) for line in rest),
        markup.cards(cards),
        markup.tag("p", audit["caveat"], css="keep"),
        markup.tag("p", _READING),
        _bounds_table(audit["bounds"]),
        *map(markup.note, notes),
    )


def _bounds_table(bounds: Tree) -> Html:
    if not bounds:
        return Html()
    header = "Audit of", "Canaries", "Guesses", "Right", "Confidence", "ε is at least", "Ceiling"
    rows = [
        [
            name,
            f"{bound['canaries']:,}",
            f"{bound['guesses']:,}",
            f"{bound['correct']:,} ({bound['correct'] / bound['guesses']:.1%})",
            _percent(bound["confidence"]),
            f"{bound['epsilon']:.3f}",
            f"{bound['ceiling']:.2f}",
        ]
        for name, bound in bounds.items()
    ]
    legend = (
        "The number of guesses was fixed before the run. The ceiling is what the audit would show "
        "had every guess been right."
    )
    if len(bounds) > 1:
        legend += " Each row has a higher confidence, so that the stated one holds for the largest."
    return markup.join([markup.table(header, rows), markup.note(legend)])


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"
