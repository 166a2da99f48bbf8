"""What to tell the user when the parties' IDs hardly match."""

from collections.abc import Sequence

from dpzv.data.holding import key_id
from dpzv.errors import InputError
from dpzv.parties.matching import Matching
from dpzv.text import quote


class OverlapError(InputError):
    """`public` is the part that clients may be told: it holds a count, and no ID."""

    def __init__(self, common: int, fewest: int, details: Sequence[str]) -> None:
        self.public = (
            f"the parties have only {common} IDs in common, and at least {fewest} are needed. "
            "IDs are compared as text, so check that all parties write them the same way"
        )
        super().__init__(" ".join([self.public + ".", *details]))


def examples(keys: Sequence[str], count: int = 3) -> str:
    shown = ", ".join(quote(key_id(key)) for key in keys[:count])
    return shown + (", ..." if len(keys) > count else "")


def suspicions(matching: Matching, local: bool) -> list[str]:
    """A sentence for each client whose overlap with the server looks like a mistake.

    A client's unmatched IDs are shown only where `local` says that one user holds all the files.
    """
    found = []
    for client, overlap in matching.overlaps.items():
        ours = [key for key in matching.keys if key not in overlap]
        theirs = matching.unmatched.get(client, [])
        hint = ""
        if local and ours and theirs:
            from dpzv.data.tables import id_mismatch_hint

            hint = id_mismatch_hint([key_id(k) for k in ours], [key_id(k) for k in theirs])
        if hint or len(overlap) < 0.1 * min(len(matching.keys), matching.sizes[client]):
            text = (
                f"Only {len(overlap):,} of the server's {len(matching.keys):,} IDs match those of "
                f"client {client!r}. Unmatched at the server: {examples(ours)}."
            )
            if local and theirs:
                text += f" Unmatched at {client!r}: {examples(theirs)}."
            found.append(f"{text} {hint}".strip())
    return found
