import base64
import datetime
import re
import shutil
import stat
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from federations import write_federation
from threads import LOOPBACK, Threads, background, finish

from dpzv.cli import app
from dpzv.errors import InputError
from dpzv.storage import read_json
from dpzv.transport.certificates import PEM, Authority, new_key, write_key
from dpzv.transport.tls import Identity

SIGN = "keys sign bank.pem --authority ca --name bank --out signed"
FINGERPRINT = r"(?:\w\w:){31}\w\w"


@pytest.fixture(autouse=True)
def authority(dpzv):
    dpzv("keys authority --out ca --days 400")
    return Authority.load(Path("ca"))


def request(*extensions, names=("bank",), key=None):
    """As another tool would make it."""
    key = key or new_key()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name) for name in names])
    builder = x509.CertificateSigningRequestBuilder(subject)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    digest = None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    return builder.sign(key, digest).public_bytes(PEM)


def renamed(pem):
    der = x509.load_pem_x509_csr(pem).public_bytes(serialization.Encoding.DER)
    body = base64.encodebytes(der.replace(b"shop", b"bank"))
    return b"-----BEGIN CERTIFICATE REQUEST-----\n%b-----END CERTIFICATE REQUEST-----\n" % body


def files():
    return {path: path.read_bytes() for path in Path().rglob("*.pem")}


def test_a_partner_sends_only_its_request_and_gets_a_usable_folder(dpzv, authority):
    (told,) = re.findall(FINGERPRINT, dpzv("keys request --name bank --out own"))
    shutil.copy("own/request.pem", "bank.pem")
    with pytest.raises(InputError, match=r"Have request\.pem signed"):
        Identity.load(Path("own"), "bank")
    shown = dpzv(f"{SIGN} --fingerprint {told.lower()} --days 9999")
    shutil.copytree("signed", "own", dirs_exist_ok=True)
    assert Identity.load(Path("own"), "bank").names == ["bank"]
    assert re.findall(FINGERPRINT, shown) == [authority.fingerprint]
    certificate = x509.load_pem_x509_certificate(Path("own/cert.pem").read_bytes())
    certificate.verify_directly_issued_by(authority.certificate)
    assert certificate.not_valid_after_utc == authority.certificate.not_valid_after_utc
    secret = [path for path, content in files().items() if b"PRIVATE KEY" in content]
    assert sorted(secret) == [Path("ca/ca-key.pem"), Path("own/key.pem")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secret} == {0o600}


def test_nothing_but_the_key_is_taken_from_a_request(dpzv):
    uses = x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH, x509.OID_CLIENT_AUTH])
    own_name = x509.SubjectAlternativeName([x509.DNSName("bank")])
    pem = request(uses, own_name, key=rsa.generate_private_key(65537, 2048))
    Path("bank.pem").write_bytes(pem.replace(b"\n", b"\r\n"))
    assert "confirm its key's fingerprint" in dpzv(SIGN)
    extensions = x509.load_pem_x509_certificate(Path("signed/cert.pem").read_bytes()).extensions
    values = {type(extension.value): extension.value for extension in extensions}
    assert list(values[x509.ExtendedKeyUsage]) == [x509.OID_CLIENT_AUTH]
    assert not values[x509.BasicConstraints].ca
    assert x509.SubjectAlternativeName not in values


SIGNING = x509.KeyUsage(True, False, False, False, False, True, False, False, False)
REFUSED = {
    "name of 'telecom', but --name is 'bank'": lambda: request(names=["telecom"]),
    "name of 'server', but": lambda: request(names=["server"]),
    "name of 'bank' and 'telecom'": lambda: request(names=["bank", "telecom"]),
    "name of no party": lambda: request(names=[]),
    "name of 'bank\\x1b[2J'": lambda: request(names=["bank\x1b[2J"]),
    "also asks for the name 'telecom'": lambda: request(
        x509.SubjectAlternativeName([x509.DNSName("telecom")])
    ),
    "asks to be an authority": lambda: request(x509.BasicConstraints(True, None)),
    "to be an authority": lambda: request(SIGNING),
    "RSA key of 1,024 bits": lambda: request(key=rsa.generate_private_key(65537, 1024)),
    "with the exponent 3.": lambda: request(key=rsa.generate_private_key(3, 2048)),
    "curve secp224r1": lambda: request(key=ec.generate_private_key(ec.SECP224R1())),
    "neither ECDSA nor RSA": lambda: request(key=ed25519.Ed25519PrivateKey.generate()),
    "not signed by its own key": lambda: renamed(request(names=["shop"])),
    "authority's own key": lambda: request(key=Authority.load(Path("ca")).key),
    "holds a private key": lambda: request() + Path("ca/ca-key.pem").read_bytes(),
    "several PEM blocks": lambda: request() + request(),
    "is not a PEM signing request": lambda: Path("ca/ca.pem").read_bytes(),
    "not a PEM signing request": lambda: bytes(range(256)),
    "or is damaged": lambda: request()[:200],
    "too large": lambda: request() + b" " * 2**16,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_request_is_refused_with_its_cause(dpzv, cause):
    Path("bank.pem").write_bytes(REFUSED[cause]())
    shown = dpzv(SIGN, 2)
    assert cause in shown
    assert "Nothing was signed" in shown
    assert not Path("signed").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{SIGN} --fingerprint AB:CD", "which is not --fingerprint"),
        (f"{SIGN} --fingerprint ''", "which is not --fingerprint"),
        (f"{SIGN} --server example.org", "--server is for the server's certificate"),
        (f"{SIGN} --name server", "give --server HOST"),
        (f"{SIGN} --name server --server example.org", "in the name of 'bank'"),
        (f"{SIGN} --authority own", "that `dpzv keys authority` made"),
        (SIGN.replace("bank.pem", "own"), "cannot be read"),
        (f"{SIGN} --out ca", "never overwritten"),
        (f"{SIGN} --out bank.pem", "is a file"),
        ("keys request --name Server --out other", "cannot be a client's name"),
        ("keys request --name bank --out own", "never overwritten"),
        ("keys authority --out ca", "never overwritten"),
    ],
)
def test_a_bad_command_changes_nothing(dpzv, line, cause):
    dpzv("keys request --name bank --out own")
    shutil.copy("own/request.pem", "bank.pem")
    before = files()
    assert cause in dpzv(line, 2)
    assert files() == before


def test_a_spoilt_or_expired_authority_signs_nothing(dpzv, monkeypatch):
    Path("bank.pem").write_bytes(request())
    later = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=401)
    with monkeypatch.context() as patch:
        patch.setattr("dpzv.transport.certificates._in", lambda days: later)
        assert "expired on" in dpzv(SIGN, 2)
    dpzv("keys authority --out other")
    shutil.copy("other/ca-key.pem", "ca")
    assert "is not the key" in dpzv(SIGN, 2)
    Path("ca/ca-key.pem").write_text("torn")
    assert "is damaged" in dpzv(SIGN, 2)


@pytest.mark.slow
def test_parties_that_made_their_own_keys_train_over_tls(dpzv, tmp_path):
    threads = Threads(write_federation(tmp_path, rows=120), tmp_path)
    for party, hosts in ("server", f"--server {LOOPBACK}"), ("bank", ""):
        dpzv(f"keys request --name {party} --out {party}")
        dpzv(f"keys sign {party}/request.pem --authority ca --name {party} --out {party} {hosts}")
    key = rsa.generate_private_key(65537, 2048)
    Path("request.pem").write_bytes(request(names=["telecom"], key=key))
    dpzv("keys sign request.pem --authority ca --name telecom --out telecom")
    write_key(Path("telecom/key.pem"), key)

    def start(party, role):
        line = f"{role} {threads.endpoint.address} run.toml --certs {party} --out run"
        line += " --set method=sealed --set sealed.labels=randomised --set data.matching=plain"
        return background(app, line.split(), standalone_mode=False)

    clients = [start(name, f"client --name {name} --server") for name in ("bank", "telecom")]
    finish(start("server", "server --listen"), *clients)
    assert read_json(Path("run/result.json"))["parties"]["telecom"]["bytes_sent"] > 0
