"""Where scores may be written: never over an input, a ledger or a run's own files."""

import csv
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from dpzv.config import SERVER, Config
from dpzv.errors import InputError
from dpzv.runs.directory import CONFIG_FILE, RESULT_FILE, RUN_FILE

_SCORE_COLUMNS = "probability_", "missing_at", "logit", "baseline", "contribution_"


def is_run_file(path: Path, out: Path) -> bool:
    """Whether a run in `out` has, or may come to have, a file of its own at `path`."""
    path, out = Path(os.path.realpath(path)), Path(os.path.realpath(out))
    if path.parent == out:
        return path.name in (RESULT_FILE, CONFIG_FILE)
    own = (
        "lock",
        RUN_FILE,
        "rows.json",
        "done.json",
        "importance.json",
        "ledger.jsonl",
        "metrics.jsonl",
    )
    in_party = path.parent.parent == out and (path.parent.name == SERVER or _has_run(path.parent))
    return in_party and (path.name in own or path.suffix in (".log", ".safetensors"))


class ScoreFiles:
    """SCORES.csv and its list of unscored IDs, checked before anything is spent on the scores."""

    def __init__(self, option: str, path: Path, config: Config, inputs: Iterable[Path]) -> None:
        self.scores = path
        self._inputs = [*inputs, *_named_files(config)]
        if why := self._objection(config):
            raise InputError(f"{option} {path} {why}. Choose another file.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name + "." * 16).close()
        except OSError as error:
            raise InputError(f"cannot write {option} {path}: {error.strerror}") from error
        numbered = (f".missing.{number}.csv" for number in itertools.count(2))
        self.missing = next(
            beside
            for suffix in itertools.chain([".missing.csv"], numbered)
            if not os.path.lexists(beside := path.with_suffix(suffix))
            or (not self._is_input(beside) and _lists_unscored(_header(beside)))
        )

    def _objection(self, config: Config) -> str | None:
        path = self.scores
        if os.path.isdir(path):
            return "is a folder"
        if self._is_input(path):
            return "is a file that this run or this command reads, and would overwrite it"
        real = Path(os.path.realpath(path))
        if any(is_run_file(real, out) for out in real.parents[:2] if _is_run_directory(out)):
            return "is one of a run's own files, and would overwrite it"
        if not os.path.exists(path) or (path.is_file() and not path.stat().st_size):
            return None
        header = _header(path)
        if "prediction" in header[1:] and all(
            name.startswith(_SCORE_COLUMNS) for name in header[header.index("prediction", 1) + 1 :]
        ):
            return None
        # Any table with IDs may be some run's input.
        keyed = any(name.casefold() in ",".join(header).casefold() for name in _id_names(config))
        if keyed or path.suffix.lower() != ".csv" or not header:
            return "exists and holds no scores, so it is not overwritten"
        return None

    def _is_input(self, path: Path) -> bool:
        return any(
            os.path.realpath(path) == os.path.realpath(other)
            or (os.path.exists(path) and os.path.exists(other) and path.samefile(other))
            for other in self._inputs
        )


def _lists_unscored(header: list[str]) -> bool:
    """Scores with a fallback end in the same column."""
    return header[1:][-1:] == ["missing_at"] and "prediction" not in header[1:]


def _named_files(config: Config) -> Iterator[Path]:
    for party in config.server, *config.clients.values():
        yield from (Path(file) for file in (party.data, party.test_data) if file)
    if ledger := config.privacy.ledger:
        yield from (Path(ledger), Path(os.path.realpath(ledger) + ".lock"))


def _id_names(config: Config) -> Iterator[str]:
    for party in config.server, *config.clients.values():
        yield from [party.id] if isinstance(party.id, str) else party.id


def _header(path: Path) -> list[str]:
    """The column names of a file that we may have written. Any other kind of file has none."""
    if not os.path.isfile(path):
        return []
    try:
        with path.open(encoding="utf-8", newline="") as file:
            return next(csv.reader([file.readline(2**20)]))
    except (OSError, ValueError, csv.Error):
        return []


def _has_run(folder: Path) -> bool:
    return os.path.exists(folder / RUN_FILE)


def _is_run_directory(out: Path) -> bool:
    return os.path.exists(out / CONFIG_FILE) or any(out.glob(f"*/{RUN_FILE}"))
