"""One run, from the server's side: find the SuperNodes, launch their clients, and serve."""

import logging
import threading
from collections.abc import Mapping

from flwr.app import Message
from flwr.serverapp import Grid

from dpzv.config import SERVER, Config
from dpzv.config.settings import offered_settings
from dpzv.errors import RunError
from dpzv.flower import messages
from dpzv.flower.discovery import find_nodes
from dpzv.flower.keys import RunKeys
from dpzv.flower.messages import Outcome, RunFailed, show_failure
from dpzv.flower.shutdown import shut_down_clients
from dpzv.report.summaries import show_result
from dpzv.report.terminal import logged_progress, say
from dpzv.runs.directory import RESULT_FILE, holds_run, require_usable
from dpzv.runs.process import Interrupted, interruptible
from dpzv.runs.progress import Progress
from dpzv.vertical.deployment import serve
from dpzv.vertical.serve import ClientGone

log = logging.getLogger("dpzv.server")

_POLL_SECONDS = 0.5
_DRAIN_SECONDS = 10.0
_SHUTDOWN_SECONDS = 60.0


def run_server(grid: Grid, keys: RunKeys) -> None:
    config, endpoint, out = keys.load(), keys.endpoint(), keys.folder
    require_usable(out, SERVER, keys.resume)  # before the wait, which may be long
    nodes = find_nodes(grid, config.client_names, keys.wait)
    show_progress = logged_progress()

    def report(progress: Progress) -> None:
        launches.note(progress)
        show_progress(progress)

    # `flwr stop` arrives as a signal, and Flower's own handler would end the process within 5 s.
    with interruptible(), Launches(grid, nodes, config, keys.resume) as launches:
        try:
            result = serve(
                config,
                out,
                endpoint,
                keys.resume,
                report=report,
                announce=lambda _: launches.start(),
                watch=launches.check,
            )
        except (Exception, Interrupted) as caught:
            error = caught if isinstance(caught, Exception) else RunError("the run was stopped")
            show_failure(error)  # now, since a client may take long to hear of it
            if isinstance(error, RunError) and holds_run(out, SERVER):
                say("To go on from here, start the run again with resume=true.")
            shut_down_clients(
                endpoint, config.client_names, lambda: launches.running, _SHUTDOWN_SECONDS
            )
            raise RunFailed from None
    show_result(result)
    say(f"The result is in {out / RESULT_FILE}")


class Launches:
    """Starts a run's ClientApps, and learns how each ends.

    A thread polls Flower, since `check` runs under the lock that every step needs.
    """

    def __init__(self, grid: Grid, nodes: Mapping[str, int], config: Config, resume: bool) -> None:
        self._grid = grid
        self._nodes = nodes
        self._config = config
        self._resume = resume
        self._pending: dict[str, str] = {}  # clients by the ID of their launch message
        self._failed: str | None = None
        self._can_go_on = False
        self._closed = threading.Event()
        self._polling = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> "Launches":
        return self

    def __exit__(self, *_: object) -> None:
        if self._polling.is_alive():  # a SuperNode logs an error if its answer outlives the run
            self._polling.join(_DRAIN_SECONDS)
        self._closed.set()

    @property
    def running(self) -> set[str]:
        return set(self._pending.copy().values())

    def start(self) -> None:
        for client, node in self._nodes.items():
            message = messages.launch(node, offered_settings(self._config, client), self._resume)
            sent = next(iter(self._grid.push_messages([message])), None)
            if not sent:
                raise RunError(f"Flower could not pass the launch to client {client!r}")
            self._pending[sent] = client
        self._polling.start()

    def note(self, progress: Progress) -> None:
        # Before the first step there are no last embeddings to go on with.
        self._can_go_on = progress.done > 0 and self._config.network.on_lost == "continue"

    def check(self) -> None:
        if self._failed is not None:
            raise ClientGone(f"client {self._failed!r} failed")

    def _poll(self) -> None:
        while self._pending and not self._closed.wait(_POLL_SECONDS):
            try:
                replies = list(self._grid.pull_messages(list(self._pending)))
            except Exception as error:  # the steps do not need Flower, and have their own deadline
                log.warning("cannot hear from the SuperLink any more: %s", error)
                return
            for reply in replies:
                self._on_reply(reply)

    def _on_reply(self, reply: Message) -> None:
        client = self._pending[reply.metadata.reply_to_message_id]
        word = messages.read_answer(reply)
        if word != Outcome.FINISHED and self._failed is None:
            what = "cannot take part as it is set up" if word == Outcome.BAD_INPUT else "has ended"
            why = messages.flower_error(reply) or "The log of its SuperNode says why."
            log.warning("client %r %s. %s", client, what, why)
            if not self._can_go_on:
                self._failed = client
        del self._pending[reply.metadata.reply_to_message_id]
