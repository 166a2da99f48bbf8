"""From a request's rows to their scores."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from dpzv.serving.dispatch import Dispatcher, Lookup
from dpzv.serving.rows import Cell, RowReader, Rows
from dpzv.vertical.prediction import FinishedServer

_Held = Mapping[str, Sequence[int]]  # the rows that each client's uploads describe


class Score(BaseModel):
    id: Annotated[Cell, Field(description='As it was sent. Several columns are joined with "|".')]
    prediction: Annotated[
        str | float | None,
        Field(description="The class or the value. Null if the private head lacks a client."),
    ]
    probabilities: Annotated[dict[str, float], Field(description="Empty for a regression.")]
    missing_at: Annotated[list[str], Field(description="The clients that did not contribute.")]
    explanation: Annotated[
        dict[str, float] | None, Field(description="Only from a server with --explain.")
    ] = None


class Scores(BaseModel):
    rows: list[Score]


@dataclass(eq=False)
class _Request:
    rows: Rows
    lookup: Lookup
    scores: list[Score] | None = None


class Scorer:
    """For one event loop. `counts` has the requests and rows so far, and nothing about any."""

    def __init__(
        self, model: FinishedServer, reader: RowReader, dispatcher: Dispatcher, explain: bool
    ) -> None:
        self.reader, self.dispatcher = reader, dispatcher
        self.counts: Counter[str] = Counter()
        self._model, self._explain = model, explain
        self._ready: list[_Request] = []

    async def score(self, given: Sequence[Mapping[str, object]]) -> Scores:
        if not given:
            return Scores(rows=[])
        rows = self.reader.read(given)  # first, so that a bad request tells the clients nothing
        request = _Request(rows, await self.dispatcher.look_up(rows.keys))
        # Requests that shared a question wake together, and a pass costs the same for all as one.
        self._ready.append(request)
        await asyncio.sleep(0)
        if request.scores is None:
            batch, self._ready = list(dict.fromkeys([request, *self._ready])), []
            self._score_together(batch)
        assert request.scores is not None
        incomplete = sum(bool(score.missing_at) for score in request.scores)
        self.counts.update(requests=1, rows=len(given), incomplete=incomplete)
        return Scores(rows=request.scores)

    @torch.inference_mode()
    def _score_together(self, batch: Sequence[_Request]) -> None:
        ids: list[Cell] = []
        held: dict[str, list[int]] = {}
        parts: dict[str, list[Tensor]] = {}
        for request in batch:
            for client, rows in request.lookup.held.items():
                held.setdefault(client, []).extend(len(ids) + row for row in rows)
                parts.setdefault(client, []).append(request.lookup.uploads[client])
            ids += request.rows.ids
        own = torch.from_numpy(np.concatenate([request.rows.features for request in batch]))
        uploads = {client: torch.cat(theirs) for client, theirs in parts.items()}
        predict = self._predict if self._model.falls_back else self._predict_complete
        scores = iter(predict(ids, own, uploads, held))
        for request in batch:
            request.scores = list(islice(scores, len(request.rows.ids)))

    def _predict(
        self, ids: Sequence[Cell], own: Tensor, uploads: Mapping[str, Tensor], held: _Held
    ) -> list[Score]:
        partly = {client: rows for client, rows in held.items() if len(rows) < len(ids)}
        found = self._model.predict(own, uploads, partly, self._explain)
        classes, scores = self._model.spec.task.classes, []
        for row, probabilities in enumerate(found.scores.tolist()):
            score = Score(
                id=ids[row],
                prediction=found.predictions[row],
                probabilities=dict(zip(classes, probabilities, strict=False)),
                missing_at=found.missing_at[row],
            )
            if self._explain:
                score.explanation = {name: its[row] for name, its in found.explanations.items()}
            scores.append(score)
        return scores

    def _predict_complete(
        self, ids: Sequence[Cell], own: Tensor, uploads: Mapping[str, Tensor], held: _Held
    ) -> list[Score]:
        """Fallback models are fitted on true labels, so none stands in for the private head."""
        places = {
            client: {row: place for place, row in enumerate(held.get(client, ()))}
            for client in self.dispatcher.clients
        }
        scores = []
        for row, id_ in enumerate(ids):
            missing = [client for client, theirs in places.items() if row not in theirs]
            scores.append(Score(id=id_, prediction=None, probabilities={}, missing_at=missing))
        if complete := [row for row, score in enumerate(scores) if not score.missing_at]:
            whole = {c: uploads[c][[places[c][row] for row in complete]] for c in places}
            found = self._predict([ids[row] for row in complete], own[complete], whole, {})
            for row, score in zip(complete, found, strict=True):
                scores[row] = score
        return scores
