"""Resuming a vertical run that has finished: it is checked, and nothing is trained or charged."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from dpzv.config import Config
from dpzv.errors import InputError
from dpzv.privacy.releases import Releases
from dpzv.runs.directory import RESULT_FILE, Folder
from dpzv.vertical.client import require_encoder, require_same_run
from dpzv.vertical.inputs import InMemoryInputs, open_client, open_server
from dpzv.vertical.open.client import ClientManifest
from dpzv.vertical.open.spec import ServerSpec
from dpzv.vertical.result import HEAD_FILE, REFIT_FILE
from dpzv.vertical.server import realign


def finished_result(
    config: Config, folder: Folder, supplied: InMemoryInputs, clients: Sequence[str] = ()
) -> dict[str, Any] | None:
    """The result, if the server's run has one and its data and files are what they were.

    `clients` are those whose folders and data are on this machine too.
    """
    if not folder.has_result() or (stored := folder.stored(config)) is None:
        return None
    record, keys = stored
    for name in HEAD_FILE, REFIT_FILE:
        if (folder.path / name).exists():
            folder.tensor_fields(name)
        elif (folder.out / RESULT_FILE).exists():
            raise InputError(
                f"this run has finished, but {folder.path / name} is missing. Restore it. Or move "
                f"{folder.out / RESULT_FILE} away, and --resume rebuilds the heads at no cost."
            )
        else:
            return None
    realign(*open_server(config, supplied)[:2], record, keys)
    terms = ServerSpec.model_validate(record["setup"]).terms
    with closing(Releases(folder.path, terms.run, terms.plan.privacy.limits)):
        result = folder.read_result()
    for name in clients:
        if not result["parties"].get(name, {}).get("lost"):
            with Folder(folder.out, name, resume=True) as theirs:
                _check_client(config, theirs, supplied, terms.run)
    return result


def _check_client(config: Config, folder: Folder, supplied: InMemoryInputs, run: str) -> None:
    name = folder.party
    if (stored := folder.stored(config)) is None:
        raise InputError(f"this run has finished, but the files in {folder.path} are missing")
    enrolment = ClientManifest.model_validate(stored[0]["enrolment"])
    require_same_run(folder, enrolment, run)
    require_encoder(folder)
    dataset = open_client(config, name, supplied, dry=True)
    rows = dataset.locate(stored[1])
    if (rows < 0).any() or dataset.digest(enrolment.preprocessing, rows) != enrolment.digest:
        raise InputError(
            f"the data of client {name!r} is not what this run began with. Restore the file, or "
            "start a new run."
        )
