"""The life cycle that every run goes through at the party that keeps the ledger.

with Run(config, settings, out, resume) as run:    # open the folder
    if run.finished: ...                           # check; nothing is charged so far
    if run.record is None:
        run.begin(record, run_id, plan)
    releases = run.open(run_id, plan)              # the first release reserves the budget
    ...                                            # train
    run.finish(result)
"""

import json
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, cast

from pydantic import BaseModel

from dpzv import storage
from dpzv.config import SERVER
from dpzv.config.loading import to_toml
from dpzv.privacy.plan import Plan
from dpzv.runs.budget import Budgeted, lifetime_account, require_apart
from dpzv.runs.directory import CONFIG_FILE, METRICS_FILE, RESULT_FILE, Folder
from dpzv.runs.results import Result
from dpzv.runs.tensorboard import TensorBoard, require_tensorboard

if TYPE_CHECKING:
    from dpzv.privacy.releases import Releases

_Result = TypeVar("_Result", bound=Result)


class RunConfig(Budgeted, Protocol):
    @property
    def tensorboard(self) -> bool | None: ...


class Run:
    """It holds DIR/server's lock until it is closed. `settings` may not change on resume.

    Opening imports nothing heavy, so that a run which is killed at once can still be resumed.
    """

    def __init__(
        self, config: RunConfig, settings: Mapping[str, str], out: Path, resume: bool
    ) -> None:
        self._config, self._settings = config, settings
        self._metrics: storage.Lines | None = None
        self._board: TensorBoard | None = None
        if config.tensorboard:
            require_tensorboard()
        with ExitStack() as stack:
            self.folder = stack.enter_context(Folder(out, SERVER, resume))
            self.record = self.folder.record(settings)  # None until a run has begun here
            require_apart(config, out)
            self._files = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    @property
    def finished(self) -> bool:
        return self.record is not None and self.folder.has_result()

    def begin(
        self,
        record: Mapping[str, Any],
        run: str,
        plan: Plan,
        files: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Store all that is fixed once, with an empty ledger. `files` are JSON files, by name."""
        from dpzv.privacy.releases import Releases

        with self.folder.starting(self._settings, record):
            for name, fields in (files or {}).items():
                self.folder.write_json(name, fields)
            Releases.create(self.folder.path, run, plan.limits)
        self.record = self.folder.read_record()

    def open(self, run: str, plan: Plan) -> "Releases":
        """The ledger and its log, tied to the lifetime budget if the config names one."""
        from dpzv.privacy.releases import Releases

        account = lifetime_account(self._config, run, plan.epsilon, plan.delta, plan.neighbours)
        releases = Releases(self.folder.path, run, plan.limits, account=account)
        self._files.callback(releases.close)
        if not (self.folder.out / CONFIG_FILE).exists():
            resolved = to_toml(cast(BaseModel, self._config)).encode()
            storage.write_bytes(self.folder.out / CONFIG_FILE, resolved, 0o644)
        self._metrics = self._files.enter_context(
            closing(storage.Lines(self.folder.path / METRICS_FILE))
        )
        if self._config.tensorboard:
            board = TensorBoard(self.folder.path / "tensorboard")
            self._board = self._files.enter_context(closing(board))
        self.log({"kind": "start", "format_version": storage.FORMAT_VERSION})
        return releases

    def log(self, row: Mapping[str, Any]) -> None:
        """A line of `metrics.jsonl`."""
        assert self._metrics is not None
        self._metrics.write(json.dumps(row))
        if self._board:
            self._board.log(row)

    def finish(self, result: _Result) -> _Result:
        """Write `result.json`, and return what it holds."""
        if self._board:
            self._board.finish(result.as_dict())
        return result.parse(
            self.folder.write_result(result.as_dict()), self.folder.out / RESULT_FILE
        )

    def result(self, model: type[_Result], run: str, plan: Plan) -> _Result:
        """Of a finished run, once its ledger and log have been found whole. Nothing is charged."""
        from dpzv.privacy.releases import Releases

        Releases(self.folder.path, run, plan.limits).close()
        return model.parse(self.folder.read_result(), self.folder.out / RESULT_FILE)
