"""What a caller over HTTP may send, and who may."""

import socket
import ssl

import httpx
import pytest
from threads import DEADLINE

from dpzv.errors import InputError
from dpzv.serving import listener, routes
from dpzv.serving.access import Access
from dpzv.serving.rows import RowReader
from dpzv.transport.certificates import issue
from dpzv.transport.channel import Address

TOKEN = "0123456789abcdef"
LOCAL, EXPOSED = Address("127.0.0.1", 8000), Address("0.0.0.0", 8000)  # neither is bound


def test_bad_requests_are_refused_with_their_cause(parties):
    parties.start("server", {"serve.max_rows": 3, "serve.max_body_bytes": 2000})
    good = parties.rows[0]
    response = parties.post([good, good | {"income": "plenty"}])
    assert response.status_code == 422
    assert response.json() == {
        "detail": "rows[1]: column 'income' is not a number. Send null if there is none.",
        "row": 1,
        "column": "income",
    }
    for body, status, words in [
        (b"", 422, "not JSON"),
        (b'{"rows": [{"id": "\\ud800"}]}', 422, "not JSON"),
        (b"[" * 1500, 422, "not JSON"),
        (b"\xff\xfe", 422, "not JSON"),
        (b"[]", 422, "an object for each row"),
        (b'{"rows": [7]}', 422, "an object for each row"),
        (b'{"rows": [{}, {}, {}, {}]}', 413, "serve.max_rows"),
        (b" " * 2001, 413, "serve.max_body_bytes"),
        (iter([b" " * 1500] * 2), 413, "serve.max_body_bytes"),
    ]:
        response = parties.http.post("/v1/score", content=body)
        assert (response.status_code, words in response.json()["detail"]) == (status, True)
    assert parties.post([good], headers={"Origin": "https://example.org"}).status_code == 403
    assert parties.post([good], headers={"Origin": f"http://{parties.address}"}).status_code == 200
    assert parties.http.get("/docs").status_code == 200
    described = parties.http.get("/openapi.json").json()["paths"]["/v1/score"]["post"]
    schema = described["requestBody"]["content"]["application/json"]["schema"]
    assert schema["properties"]["rows"]["items"]["required"] == list(good)


def test_an_unexpected_error_shows_its_text_to_nobody(parties, monkeypatch, caplog):
    monkeypatch.setattr(RowReader, "read", lambda reader, rows: float(rows[0]["id"]))
    parties.start("server")
    response = parties.post(parties.rows[:1])
    assert response.status_code == 500
    assert "ValueError" in caplog.text
    assert "c00000" not in caplog.text + response.text


def test_a_request_that_never_ends_is_dropped(parties, monkeypatch):
    parties.start("server")
    monkeypatch.setattr(routes, "BODY_SECONDS", 0.05)
    with socket.create_connection(parties.address, DEADLINE) as link:
        link.sendall(b"POST /v1/score HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        assert link.recv(99).startswith(b"HTTP/1.1 408")
    monkeypatch.setattr(listener, "_IDLE_SECONDS", 0.5)
    with socket.create_connection(parties.address, DEADLINE) as link:
        link.sendall(b"POST /v1/score HTTP/1.1\r\nHo")
        assert link.recv(99) == b""


def test_tls_and_a_token_guard_the_scores_the_clients_names_and_the_columns(parties, tmp_path):
    issue(tmp_path / "certs", ["127.0.0.1"], ["bank"])
    certs, url = tmp_path / "certs" / "server", f"https://{parties.address}"
    trust = ssl.create_default_context(cafile=certs / "ca.pem")
    parties.http = httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=DEADLINE)
    parties.start("server", access=Access(parties.address, certs, TOKEN.encode()))
    for wrong in "", TOKEN, f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é".encode():
        assert parties.post(parties.rows, headers={"Authorization": wrong}).status_code == 401
    assert parties.http.get("/healthz").json() == {"status": "ok"}
    described = parties.http.get("/openapi.json")
    assert "income" not in described.text
    assert described.json()["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    parties.http.headers["Authorization"] = f"Bearer {TOKEN}"
    assert len(parties.score(parties.rows)) == 40
    assert parties.http.get("/healthz").json()["clients"] == {"bank": "down", "telecom": "down"}


def test_off_loopback_needs_tls_and_a_token_unless_insecure(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("DPZV_TOKEN", raising=False)
    issue(tmp_path / "certs", ["127.0.0.1"], ["bank"])
    certs, file = tmp_path / "certs" / "server", tmp_path / "token"
    assert Access.choose(LOCAL, certs, None, None) == Access(LOCAL)
    with pytest.raises(InputError, match="needs a bearer token"):
        Access.choose(EXPOSED, certs, None, None)
    assert Access.choose(EXPOSED, None, None, None) == Access(EXPOSED)
    assert "can ask for scores" in caplog.text
    file.write_text(f"{TOKEN}\r\n")
    assert Access.choose(EXPOSED, certs, None, file) == Access(EXPOSED, certs, TOKEN.encode())
    monkeypatch.setenv("DPZV_TOKEN", TOKEN)
    assert Access.choose(LOCAL, None, certs, None) == Access(LOCAL, certs, TOKEN.encode())
    with pytest.raises(InputError, match="HTTPS needs a PEM certificate"):
        Access.choose(EXPOSED, certs, tmp_path, None)
    with pytest.raises(InputError, match="cannot read --token-file"):
        Access.choose(EXPOSED, certs, None, tmp_path / "absent")
    for weak in "", "short":
        monkeypatch.setenv("DPZV_TOKEN", weak)
        with pytest.raises(InputError, match="16 to 1,024"):
            Access.choose(LOCAL, certs, None, None)
