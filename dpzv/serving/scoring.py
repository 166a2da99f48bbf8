"""From a request's rows to their scores."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from dpzv.serving.dispatch import Dispatcher, Lookup
from dpzv.serving.rows import Cell, RowReader, Rows
from dpzv.vertical.prediction import FinishedServer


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


class Scorer:
    """For one event loop. `counts` has the requests and rows so far, and nothing about any."""

    def __init__(
        self, model: FinishedServer, reader: RowReader, dispatcher: Dispatcher, explain: bool
    ) -> None:
        self.reader, self.dispatcher = reader, dispatcher
        self.counts: Counter[str] = Counter()
        self._model, self._explain = model, explain

    async def score(self, given: Sequence[Mapping[str, object]]) -> Scores:
        if not given:
            return Scores(rows=[])
        rows = self.reader.read(given)  # first, so that a bad request tells the clients nothing
        lookup = await self.dispatcher.look_up(rows.keys)
        own = torch.from_numpy(rows.features)
        if self._model.falls_back:
            scores = self._predict(rows.ids, own, lookup.uploads, lookup.held)
        else:
            scores = self._predict_complete(rows, own, lookup)
        incomplete = sum(bool(score.missing_at) for score in scores)
        self.counts.update(requests=1, rows=len(scores), incomplete=incomplete)
        return Scores(rows=scores)

    def _predict(
        self,
        ids: Sequence[Cell],
        own: Tensor,
        uploads: Mapping[str, Tensor],
        held: Mapping[str, Sequence[int]],
    ) -> list[Score]:
        found = self._model.predict(own, uploads, held, self._explain)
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

    def _predict_complete(self, rows: Rows, own: Tensor, lookup: Lookup) -> list[Score]:
        """Fallback models are fitted on true labels, so none stands in for the private head."""
        places = {
            client: {row: place for place, row in enumerate(lookup.held.get(client, ()))}
            for client in self.dispatcher.clients
        }
        scores = []
        for row, id_ in enumerate(rows.ids):
            missing = [client for client, theirs in places.items() if row not in theirs]
            scores.append(Score(id=id_, prediction=None, probabilities={}, missing_at=missing))
        if complete := [row for row, score in enumerate(scores) if not score.missing_at]:
            uploads = {c: lookup.uploads[c][[places[c][row] for row in complete]] for c in places}
            found = self._predict([rows.ids[row] for row in complete], own[complete], uploads, {})
            for row, score in zip(complete, found, strict=True):
                scores[row] = score
        return scores
