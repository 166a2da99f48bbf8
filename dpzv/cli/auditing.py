"""`dpzv audit`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from dpzv.cli.options import ConfigPath, Settings
from dpzv.errors import RunError
from dpzv.report.terminal import announce, live_progress, say, say_table, show_logs
from dpzv.runs.process import Interrupted, importing
from dpzv.runs.progress import Progress


def audit(
    config: ConfigPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For audit.json and report.html.")],
    settings: Settings = None,
    party: Annotated[
        str | None,
        typer.Option(
            metavar="CLIENT",
            help="On this client's file alone: how well could a server rebuild its columns?",
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="How many runs go side by side."),
    ] = None,
) -> None:
    """Measure the privacy that a config claims. Exits 1 if the claim is refuted.

    The audit's own keys are set like any other: --set audit.confidence=0.99, or, for the lower
    bound on ε alone, --set audit.parts=bound.
    """
    from dpzv.config.loading import is_finetune, parse_settings, read_toml
    from dpzv.runs.audit_results import Audit

    show_logs()
    overrides = parse_settings(settings or ())
    if party is not None:
        _audit_alone(config, overrides, out, party)
        return
    run_audit: Callable[..., Audit]
    with importing():
        if is_finetune(read_toml(config), overrides):
            from dpzv.audits.language import audit_language as run_audit
        else:
            from dpzv.audits.vertical import audit_vertical

            run_audit = partial(audit_vertical, jobs=jobs)
    with _auditing(out) as progress:
        found = run_audit(config, overrides, out, announce, progress)
    say("", *found.summary, f"The audit is in {out}, with report.html")
    if found.verdict == "exceeded":
        raise RunError(found.statement[0])


def _audit_alone(config: Path, overrides: Mapping[str, Any], out: Path, party: str) -> None:
    from dpzv.audits.partner import audit_partner
    from dpzv.report.partner_audit import columns_table, findings, limits

    with _auditing(out) as progress:
        found = audit_partner(config, overrides, out, announce, progress, party=party)
    say("", *findings(found), "")
    say_table(*columns_table(found))
    say(*(f"- {line}" for line in limits(found)), f"The audit is in {out}, with report.html")


@contextmanager
def _auditing(out: Path) -> Iterator[Callable[[Progress], None]]:
    try:
        with live_progress() as progress:
            yield progress
    except Interrupted as signal_name:
        raise RunError(
            f"interrupted by {signal_name}. An audit cannot resume. What it had finished, if "
            f"anything, is in {out}."
        ) from None
