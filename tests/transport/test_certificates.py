import datetime
import os
import stat

import pytest
from cryptography import x509
from typer.testing import CliRunner

from dpzv.cli import app
from dpzv.errors import InputError
from dpzv.transport.certificates import issue
from dpzv.transport.tls import Identity


def read(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


@pytest.mark.parametrize("clients", ["--client bank telecom", "--client bank --client telecom"])
def test_the_command_writes_one_folder_for_each_party(tmp_path, clients):
    hosts = ["--server", "fl.example.org", "--server", "127.0.0.1"]
    words = ["certs", *hosts, *clients.split(), "--out", str(tmp_path), "--days", "30"]
    assert CliRunner().invoke(app, words).exit_code == 0
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("**/*.*")}
    parties = "server", "bank", "telecom"
    assert files == {f"{party}/{name}.pem" for party in parties for name in ("ca", "cert", "key")}
    assert Identity.load(tmp_path / "server").names == ["server", "fl.example.org", "127.0.0.1"]
    assert Identity.load(tmp_path / "bank", "bank").names == ["bank"]
    left = read(tmp_path / "bank/cert.pem").not_valid_after_utc - datetime.datetime.now(
        datetime.UTC
    )
    assert left.days == 29


def test_one_authority_signs_every_party_and_its_key_is_not_kept(tmp_path):
    folders = issue(tmp_path, ["localhost"], ["bank"])
    authority = read(tmp_path / "server/ca.pem")
    for folder in folders:
        assert read(folder / "ca.pem") == authority
        read(folder / "cert.pem").verify_directly_issued_by(authority)
    keys = [path for path in tmp_path.glob("*/*") if b"PRIVATE KEY" in path.read_bytes()]
    assert sorted(keys) == sorted(folder / "key.pem" for folder in folders)
    assert len({key.read_bytes() for key in keys}) == 2


def test_keys_are_mode_0600_whatever_the_umask(tmp_path):
    earlier = os.umask(0)
    try:
        folders = issue(tmp_path, ["localhost"], ["bank"])
    finally:
        os.umask(earlier)
    assert {stat.S_IMODE((folder / "key.pem").stat().st_mode) for folder in folders} == {0o600}


def test_keys_are_never_overwritten(tmp_path):
    issue(tmp_path, ["localhost"], ["bank"])
    key = (tmp_path / "server/key.pem").read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        issue(tmp_path, ["localhost"], ["shop"])
    assert (tmp_path / "server/key.pem").read_bytes() == key
    assert not (tmp_path / "shop").exists()


@pytest.mark.parametrize(
    ("host", "clients", "message"),
    [
        ("localhost:7443", ["bank"], "without a port"),
        ("localhost", ["../bank"], "cannot be a client's name"),
        ("localhost", ["Server"], "cannot be a client's name"),
        ("localhost", ["bank", "bank"], "cannot be a client's name"),
    ],
)
def test_bad_names_are_refused_before_anything_is_written(tmp_path, host, clients, message):
    with pytest.raises(InputError, match=message):
        issue(tmp_path / "certs", [host], clients)
    assert not list(tmp_path.iterdir())
