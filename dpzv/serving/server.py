"""A serving server: HTTP for its callers, and the usual links for its clients."""

import logging
import threading
from pathlib import Path

from dpzv.config import SERVER, Config
from dpzv.data.tables.words import count_of
from dpzv.errors import RunError
from dpzv.serving.access import Access
from dpzv.serving.dispatch import Dispatcher
from dpzv.serving.listener import answering
from dpzv.serving.routes import build_app
from dpzv.serving.rows import RowReader
from dpzv.serving.scoring import Scorer
from dpzv.transport.codec import Traffic
from dpzv.vertical.deployment import Endpoint, set_threads
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.prediction import FinishedServer, Options
from dpzv.vertical.serve import listening

log = logging.getLogger("dpzv.server")

_WATCH_SECONDS = 0.25


def serve_scores(
    config: Config,
    out: Path,
    options: Options,
    endpoint: Endpoint,
    access: Access,
    stop: threading.Event,
) -> None:
    """Answer HTTP until `stop` is set, or the process is interrupted."""
    set_threads(config, SERVER, endpoint.address.is_loopback)
    model = FinishedServer(config, out, options.head, InMemoryInputs())
    model.require(options)
    if model.falls_back:
        model.prepare()
    dispatcher = Dispatcher(model.spec, config.serve.deadline)
    reader = RowReader(config.server, model.preprocessing)
    scorer = Scorer(model, reader, dispatcher, options.explain)
    app, where = build_app(scorer, access, config.serve), (endpoint.address, endpoint.identity)
    with listening(
        dispatcher, dispatcher.clients, Traffic(), *where, dispatcher.disconnect
    ) as link:
        dispatcher.lock = link.changed
        try:
            with answering(app, access) as (address, thread):
                needs = "with" if access.token else "without"
                log.info("scoring at %s://%s/v1/score, %s a token", access.scheme, address, needs)
                while not stop.wait(_WATCH_SECONDS):
                    if link.failure is not None:
                        raise link.failure
                    if not thread.is_alive():
                        raise RunError("the HTTP server has failed. Start this party again.")
        finally:
            counts = scorer.counts
            rows, requests = (
                count_of(counts["rows"], "row"),
                count_of(counts["requests"], "request"),
            )
            log.info("answered %s for %s; %s lacked a client", requests, rows, counts["incomplete"])
