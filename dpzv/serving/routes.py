"""The HTTP routes and their OpenAPI page."""

import asyncio
import logging
import traceback
from importlib.metadata import version
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from dpzv.config.schema import Serve
from dpzv.serving.access import Access
from dpzv.serving.dispatch import State
from dpzv.serving.rows import BadRow, RowReader
from dpzv.serving.scoring import Scorer, Scores

log = logging.getLogger("dpzv.server")

BODY_SECONDS = 10.0
_CLOSE = {"Connection": "close"}  # the rest of the body is not worth reading
_JSON_TYPES = {"number": ["number", "string"], "date": ["string"]}


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    clients: dict[str, State] | None = Field(
        default=None, description="Only for callers that may score."
    )


class Problem(BaseModel):
    detail: str
    row: int | None = Field(
        default=None, description="The place of a bad row in the request, from 0."
    )
    column: str | None = None


def build_app(scorer: Scorer, access: Access, limits: Serve) -> FastAPI:
    app = FastAPI(title="dpzv", version=version("dpzv"), redoc_url=None)

    def admits(request: Request) -> bool:
        headers = request.headers
        return access.admits(headers.get("authorization", ""), headers.get("origin"))

    @app.get("/healthz", response_model_exclude_none=True)
    async def health(request: Request) -> Health:
        """The server scores rows whether its clients are up or not."""
        states = {client: scorer.dispatcher.state(client) for client in scorer.dispatcher.clients}
        return Health(clients=states if admits(request) else None)

    # The page needs no token, so it shows the columns only where scoring needs none either.
    described = _request_body(None if access.token else scorer.reader, limits.max_rows)
    security: dict[str, Any] = {"security": [{"token": []}]} if access.token else {}

    @app.post(
        "/v1/score",
        response_model=Scores,
        responses={status: {"model": Problem} for status in (401, 403, 408, 413, 422)},
        openapi_extra={"requestBody": described, **security},
    )
    async def score(request: Request) -> Response:
        """Each row has the ID and the server's own columns. The clients add theirs by the ID."""
        if not admits(request):
            if access.token is None:
                raise HTTPException(403, "another site's page cannot ask for scores", _CLOSE)
            challenge = {"WWW-Authenticate": "Bearer", **_CLOSE}
            raise HTTPException(401, "send the header 'Authorization: Bearer TOKEN'", challenge)
        rows = _parse(await _read_body(request, limits.max_body_bytes), limits.max_rows)
        try:
            return _json(await scorer.score(rows))
        except BadRow as error:
            return _json(Problem(detail=str(error), row=error.row, column=error.column), 422)
        except Exception as error:  # its text could show a cell, so only its place is logged
            place = "".join(traceback.format_tb(error.__traceback__))
            log.error("a request failed with %s:\n%s", type(error).__name__, place)
            return _json(Problem(detail="the request failed, and the log says where"), 500)

    if access.token:
        bearer = {"type": "http", "scheme": "bearer"}
        app.openapi()["components"]["securitySchemes"] = {"token": bearer}
    return app


def _json(content: BaseModel, status: int = 200) -> Response:
    body = content.model_dump_json(exclude_unset=True)
    return Response(body, status, {"Cache-Control": "no-store"}, "application/json")


async def _read_body(request: Request, most: int) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    why = f"the body has more than {most:,} bytes (serve.max_body_bytes)"
                    raise HTTPException(413, why)
    except (TimeoutError, ClientDisconnect):
        why = f"the body did not arrive within {BODY_SECONDS:g} s"
        raise HTTPException(408, why, _CLOSE) from None
    return body


def _parse(body: bytearray, most: int) -> list[dict[str, object]]:
    try:
        document = from_json(body, cache_strings="keys")
    except ValueError as error:
        raise HTTPException(422, f"the body is not JSON: {error}") from None
    rows = document.get("rows") if isinstance(document, dict) else None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise HTTPException(422, 'the body must be {"rows": [...]}, with an object for each row')
    if len(rows) > most:
        raise HTTPException(413, f"the request has more than {most:,} rows (serve.max_rows)")
    return rows


def _request_body(reader: RowReader | None, most: int) -> dict[str, Any]:
    row: dict[str, Any] = {"type": "object", "description": "The ID and the server's columns."}
    if reader is not None:
        columns = {name: {"type": ["string", "integer"]} for name in reader.id_names}
        for code in reader.codes:
            types = _JSON_TYPES.get(code.kind, ["string", "number", "boolean"])
            columns[code.name] = {"type": [*types, "null"]}
        row |= {"properties": columns, "required": list(columns)}
    rows = {"type": "array", "items": row, "maxItems": most}
    schema = {"type": "object", "properties": {"rows": rows}, "required": ["rows"]}
    return {"required": True, "content": {"application/json": {"schema": schema}}}
