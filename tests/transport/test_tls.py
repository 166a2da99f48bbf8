import datetime
import logging
import shutil

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from threads import Relay
from transport.echo import Echo, call, serving

from dpzv.errors import InputError
from dpzv.transport.certificates import issue
from dpzv.transport.channel import Address
from dpzv.transport.messages import Message
from dpzv.transport.tls import Identity

PEM = serialization.Encoding.PEM


class Certificate:
    """One from an organisation's own authority. Without an `issuer` it is a root."""

    def __init__(self, name, issuer=None, hosts=(), days=30, signs=False, key=None):
        self.key = key or ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={name},O=Example")
        signer, now = issuer or self, datetime.datetime.now(datetime.UTC)
        start, end = now - datetime.timedelta(days=10), now + datetime.timedelta(days=days)
        builder = x509.CertificateBuilder(
            signer.name, self.name, self.key.public_key(), x509.random_serial_number(), start, end
        ).add_extension(x509.BasicConstraints(signs or issuer is None, None), critical=True)
        if hosts:
            names = x509.SubjectAlternativeName(map(x509.DNSName, hosts))
            builder = builder.add_extension(names, critical=False)
        self.pem = builder.sign(signer.key, hashes.SHA256()).public_bytes(PEM)

    def write(self, folder, trusted, intermediates=()):
        folder.mkdir()
        (folder / "ca.pem").write_bytes(b"".join(c.pem for c in trusted))
        (folder / "cert.pem").write_bytes(b"".join(c.pem for c in (self, *intermediates)))
        form, plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (folder / "key.pem").write_bytes(self.key.private_bytes(PEM, form, plain))
        (folder / "key.pem").chmod(0o600)
        return folder


def unchecked(folder):
    """As a party that loaded its files while they were still good."""
    return Identity(folder, *((folder / f"{n}.pem").read_bytes() for n in ("ca", "cert", "key")))


def by_name(server):
    return Address("localhost", server.address.port)


@pytest.fixture
def certs(tmp_path):
    issue(tmp_path / "certs", ["127.0.0.1"], ["bank", "telecom", "shop"])
    return tmp_path / "certs"


@pytest.fixture
def server(certs):
    with serving(Echo(), Identity.load(certs / "server")) as hub:
        yield hub


def test_mutual_tls_hides_names_and_messages(certs, server):
    request = Message("hello", fields={"word": "confidential"})
    with Relay(server.address) as relay:
        answers = call(
            relay.endpoint.address, request, identity=Identity.load(certs / "bank", "bank")
        )
    assert answers[0].fields == request.fields
    assert b"confidential" not in relay.up + relay.down
    assert b"dpzv-client" not in relay.up


def test_a_name_is_bound_to_its_certificate_at_both_ends(certs, server):
    with pytest.raises(InputError, match=r"is for \['telecom'\], not for the client name 'bank'"):
        Identity.load(certs / "telecom", "bank")
    with pytest.raises(InputError, match=r"refused this client: its certificate is for \['telecom"):
        call(server.address, name="bank", identity=Identity.load(certs / "telecom", "telecom"))


def test_a_good_certificate_does_not_admit_an_unknown_name(certs, server):
    with pytest.raises(InputError, match="'shop' is an unknown name"):
        call(server.address, name="shop", identity=Identity.load(certs / "shop", "shop"))


def test_a_health_probe_needs_a_certificate_but_no_place_in_the_config(certs, server):
    def probe(*secret):
        credentials, direct = grpc.ssl_channel_credentials(*secret), [("grpc.enable_http_proxy", 0)]
        with grpc.secure_channel(str(server.address), credentials, direct) as channel:
            return HealthStub(channel).Check(HealthCheckRequest(), timeout=60).status

    shop = Identity.load(certs / "shop", "shop")
    assert probe(shop.authority, shop.key, shop.chain) == HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError):
        probe(shop.authority)


def test_a_client_of_another_authority_is_told_so(certs, server, tmp_path):
    _, stranger = issue(tmp_path / "other", ["127.0.0.1"], ["bank"])
    with pytest.raises(InputError, match=r"not from the authority in this client's ca\.pem"):
        call(server.address, identity=Identity.load(stranger, "bank"))
    shutil.copy(certs / "bank/ca.pem", stranger)
    with pytest.raises(InputError, match="rejected this client's certificate"):
        call(server.address, identity=Identity.load(stranger, "bank"))


def test_a_wrong_host_name_is_named(certs, server):
    with pytest.raises(InputError, match="not for the host name 'localhost'"):
        call(by_name(server), identity=Identity.load(certs / "bank", "bank"))


def test_plain_text_against_tls_is_told_which_option_to_give(server):
    with pytest.raises(InputError, match=r"requires TLS\. Give --certs"):
        call(server.address)


def test_tls_against_plain_text_is_told_which_option_to_give(certs):
    with serving(Echo()) as plain, pytest.raises(InputError, match="speaks plain text"):
        call(plain.address, identity=Identity.load(certs / "bank", "bank"))


@pytest.mark.parametrize(
    ("expired", "message"),
    [("bank", "rejected this client's certificate"), ("server", "out of date")],
)
def test_an_expired_certificate_stops_its_owner_and_is_refused_by_the_peer(
    tmp_path, expired, message
):
    root = Certificate("root")
    for name, hosts in ("server", ["localhost"]), ("bank", []):
        Certificate(name, root, hosts, -1 if name == expired else 1).write(tmp_path / name, [root])
    with pytest.raises(InputError, match=rf"{expired}/cert\.pem expired on"):
        Identity.load(tmp_path / expired, None if expired == "server" else expired)
    with (
        serving(Echo(), unchecked(tmp_path / "server")) as hub,
        pytest.raises(InputError, match=message),
    ):
        call(by_name(hub), identity=unchecked(tmp_path / "bank"))


def test_an_expired_authority_is_named(tmp_path):
    root = Certificate("root", days=-1)
    with pytest.raises(InputError, match=r"ca\.pem expired on"):
        Identity.load(Certificate("bank", root).write(tmp_path / "bank", [root]), "bank")


def test_a_server_that_is_given_a_clients_folder_says_so(certs):
    with pytest.raises(InputError, match="is not for a server"):
        Identity.load(certs / "telecom")


def test_organisations_use_their_own_authorities_with_rsa_and_an_intermediate(tmp_path):
    ours, theirs = Certificate("insurer root"), Certificate("bank root")
    middle = Certificate("bank issuing", theirs, signs=True)
    key = rsa.generate_private_key(65537, 2048)
    host = Certificate("fl", ours, ["localhost"], key=key).write(tmp_path / "fl", [ours, theirs])
    member = Certificate("ml.example.org", middle, ["bank"])
    bank = member.write(tmp_path / "bank", [ours], [middle])
    service = Echo()
    with serving(service, Identity.load(host)) as hub:
        call(by_name(hub), identity=Identity.load(bank, "bank"))
    assert service.heard == ["bank"]


def test_a_kind_of_key_that_grpc_lacks_is_refused(tmp_path):
    root = Certificate("root")
    folder = Certificate("bank", root, key=ed25519.Ed25519PrivateKey.generate())
    with pytest.raises(InputError, match="RSA or ECDSA"):
        Identity.load(folder.write(tmp_path / "bank", [root]), "bank")


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("ca.pem", None, r"cannot read .*ca\.pem"),
        ("cert.pem", "bank/key.pem", r"cert\.pem is not a PEM certificate"),
        ("key.pem", "bank/cert.pem", "not an unencrypted PEM private key"),
        ("key.pem", "telecom/key.pem", "is not the key of"),
    ],
)
def test_a_wrong_file_is_named(certs, name, source, message):
    (certs / "bank" / name).unlink()
    if source:
        shutil.copy(certs / source, certs / "bank" / name)
    with pytest.raises(InputError, match=message):
        Identity.load(certs / "bank", "bank")


def test_a_key_that_others_can_read_draws_a_warning(certs, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("dpzv"), "propagate", True)
    Identity.load(certs / "bank", "bank")
    assert "chmod" not in caplog.text
    (certs / "bank/key.pem").chmod(0o644)
    Identity.load(certs / "bank", "bank")
    assert "chmod 600" in caplog.text
