"""Which of a data set's files, folders or splits train, and in what order its rows stand."""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence

# Of those that a data set has, the first kind gives the test rows.
_HELD_OUT = ("test", "testing", "heldout", "dev", "validation", "valid", "val")
_TRAINING = ("train", "training")


def is_split_name(name: str) -> bool:
    return name.lower() in (*_TRAINING, *_HELD_OUT)


def held_out(names: Collection[str]) -> set[str]:
    """Those of `names`, such as "dev.tsv" or "test_2", that hold the test rows."""
    for kind in _HELD_OUT:
        found = {name for name in names if kind in re.split(r"[^a-z]+", name.lower())}
        if found and len(found) < len(names):
            return found
    return set()


def digest(content: Iterable[bytes]) -> bytes:
    return hashlib.blake2b(b"\0".join(content), digest_size=12).digest()


def order(digests: Sequence[bytes], is_test: Sequence[bool]) -> list[int]:
    """Test rows last, and else by content: files are often sorted by class, and IDs are public."""
    return sorted(range(len(digests)), key=lambda row: (is_test[row], digests[row]))
