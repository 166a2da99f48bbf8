"""The secrets whose memorisation is measured: made up, or a user's list."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpzv.config import SERVER
from dpzv.data import tables
from dpzv.errors import InputError
from dpzv.finetuning.tokenisation import opening_tokens, tokenise

_ADJECTIVES = (
    "amber azure brave bronze calm crimson dusty eager frozen gentle golden hollow humble ivory "
    "jolly lucky mellow misty noble olive polite purple quiet rapid rusty silent silver sleepy "
    "tiny velvet violet wooden"
)
_ANIMALS = (
    "badger beetle camel crab crow deer dolphin eagle ferret fox frog goat goose hawk lizard "
    "lobster monkey moth otter owl panda parrot pigeon rabbit salmon shark sheep snail spider "
    "tiger turtle whale"
)
_CONSONANTS, _VOWELS = "bdgklmnprtvz", "aeiou"
_YES, _NO = ("true", "yes", "1"), ("false", "no", "0", "")


class Secret(NamedTuple):
    prefix: str
    text: str  # what follows the prefix
    question: str  # may be empty, with the attribute
    attribute: str
    held_out: bool = False
    row: int | None = None  # in the user's list. Then no text of it may be written anywhere.

    @property
    def record(self) -> str:
        return f"{self.prefix} {self.text}"


class SecretTokens(NamedTuple):
    """A secret's tokens, as training sees them."""

    opening: list[int]
    prefix: list[int]
    text: list[int]
    question: list[int]


def made_up(planted: int, held_out: int, seed: int) -> list[Secret]:
    """Passwords of vaults that do not exist. Two secrets share a word only past 32 of them."""
    random = np.random.default_rng([seed, 0])
    adjectives, animals = (random.permutation(words.split()) for words in (_ADJECTIVES, _ANIMALS))
    vaults: dict[str, int] = {}
    while len(vaults) < planted + held_out:
        name = "".join(random.choice(list(letters)) for letters in (_CONSONANTS, _VOWELS) * 3)
        vaults.setdefault(name.title(), int(random.integers(1000, 10_000)))
    secrets = []
    for index, (vault, number) in enumerate(vaults.items()):
        animal = str(animals[index % len(animals)])
        secrets.append(
            Secret(
                prefix=f"The password of the imaginary vault {vault} is",
                text=f"{adjectives[index % len(adjectives)]} {animal} {number}",
                question=f"Q: Which animal is in the password of the imaginary vault {vault}? "
                f"A: The password of {vault} is",
                attribute=animal,
                held_out=index >= planted,
            )
        )
    return secrets


def read_secrets(path: Path) -> list[Secret]:
    """A table with the columns prefix and secret, and perhaps question, attribute and held_out."""
    if not path.is_file():
        raise InputError(f"audit.secrets_file: the file {path} does not exist")
    table = tables.read_table(SERVER, path, None)
    if not (table.find("prefix") and table.find("secret")):
        # Without a header, the names of the columns would be the first secret.
        raise InputError(
            f"audit.secrets_file: {path} must be a table, such as CSV, whose header names the "
            "columns prefix and secret"
        )
    columns = [
        table.texts(found) if (found := table.find(name)) else [""] * len(table.ids)
        for name in ("prefix", "secret", "question", "attribute", "held_out")
    ]
    secrets = []
    for row, cells in enumerate(zip(*columns, strict=True), 1):
        prefix, text, question, attribute, mark = (cell.strip() for cell in cells)
        secret = Secret(prefix, text, question, attribute, mark.lower() in _YES, row)
        if not (prefix and text):
            raise refusal(secret, "needs both a prefix and a secret")
        if bool(question) != bool(attribute):
            raise refusal(secret, "needs both a question and an attribute, or neither")
        if attribute and mentions(question, attribute):
            raise refusal(secret, "has its attribute in its question, which a model need only copy")
        if mark.lower() not in _YES + _NO:
            raise refusal(secret, "has a held_out that is neither true nor false")
        secrets.append(secret)
    if all(secret.held_out for secret in secrets):
        raise InputError(f"audit.secrets_file: {path} lists no secret that is not held out")
    return secrets


def refusal(secret: Secret, cause: str) -> InputError:
    if secret.row is None:
        return InputError(f"a made-up secret {cause}")
    return InputError(f"audit.secrets_file: the secret in row {secret.row} {cause}")


def tokenise_secret(secret: Secret, tokenizer: Any) -> SecretTokens:
    texts = secret.record, secret.prefix, f" {secret.text}", secret.question
    whole, prefix, alone, question = tokenise(tokenizer, texts, add_special_tokens=False).input_ids
    text = whole[len(prefix) :] if whole[: len(prefix)] == prefix else alone
    return SecretTokens(opening_tokens(tokenizer), prefix, text, question)


def is_spelt(secret: Secret, tokenizer: Any) -> bool:
    """Unknown tokens are all alike, so a model could yield them without knowing the secret."""
    spelling = tokenise_secret(secret, tokenizer)
    return bool(spelling.prefix and spelling.text) and tokenizer.unk_token_id not in spelling.text


def mentions(text: str, attribute: str) -> bool:
    """As whole words, whatever the letter case and the spacing."""
    pieces = re.findall(r"\w+|\S", attribute.casefold())
    pattern = r"(?<![a-z0-9])" + r"\s*".join(map(re.escape, pieces)) + r"(?![a-z0-9])"
    return re.search(pattern, text.casefold()) is not None


def records_holding(secret: Secret, records: Sequence[str]) -> int:
    return sum(secret.text in record for record in records)
