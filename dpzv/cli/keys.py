"""`dpzv keys`: certificates for which no private key leaves the party that made it."""

from pathlib import Path
from typing import Annotated

import typer

from dpzv.report.terminal import say

app = typer.Typer(
    help="Make certificates from signing requests, so that each party keeps its own key.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Days = Annotated[int, typer.Option(min=1, max=36_500, help="How long it is valid.")]
Name = Annotated[str, typer.Option(help="The client's name in the config, or 'server'.")]


@app.command()
def authority(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets ca.pem and ca-key.pem.")],
    days: Days = 3650,
) -> None:
    """Make the authority that signs every party's request."""
    from dpzv.transport.certificates import AUTHORITY_KEY_FILE, Authority

    made = Authority.new(days)
    made.save(out)
    say(
        f"Keep {out / AUTHORITY_KEY_FILE} secret: whoever has it can pose as any party.",
        f"The authority's fingerprint is {made.fingerprint}",
    )


@app.command()
def request(
    name: Name,
    out: Annotated[Path, typer.Option(metavar="DIR", help="This party's folder for --certs.")],
) -> None:
    """Make this party's own key, and a request to have it signed."""
    from dpzv.transport.signing_requests import make_request
    from dpzv.transport.tls import AUTHORITY_FILE, CHAIN_FILE, KEY_FILE, REQUEST_FILE

    fingerprint = make_request(out, name)
    say(
        f"Send {out / REQUEST_FILE} to the authority's holder. {KEY_FILE} never leaves here.",
        f"Put the {CHAIN_FILE} and {AUTHORITY_FILE} that come back into {out}.",
        f"Tell the holder the key's fingerprint in another way, such as a call: {fingerprint}",
    )


@app.command()
def sign(
    file: Annotated[Path, typer.Argument(metavar="REQUEST", help="A party's request.pem.")],
    authority: Annotated[Path, typer.Option(metavar="DIR", help="From `dpzv keys authority`.")],
    name: Name,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets cert.pem and ca.pem.")],
    server: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="For the server: a name or address that clients dial."),
    ] = None,
    fingerprint: Annotated[
        str | None, typer.Option(help="The key's, as the party has told it in another way.")
    ] = None,
    days: Days = 365,
) -> None:
    """Check a party's request, and sign it."""
    from dpzv.transport.certificates import Authority
    from dpzv.transport.signing_requests import sign_request
    from dpzv.transport.tls import AUTHORITY_FILE, CHAIN_FILE

    signer = Authority.load(authority)
    certificate, found = sign_request(file, signer, name, server or (), out, days, fingerprint)
    say(f"Signed for {name}, until {certificate.not_valid_after_utc:%F}.")
    if fingerprint is None:
        say(f"Before you send it, have {name} confirm its key's fingerprint: {found}")
    say(
        f"Send {out / CHAIN_FILE} and {out / AUTHORITY_FILE} to {name}. Neither is secret.",
        f"The authority's fingerprint is {signer.fingerprint}",
    )
