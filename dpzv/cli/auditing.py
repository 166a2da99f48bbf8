"""`dpzv audit`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from dpzv.cli.options import ConfigPath, Settings
from dpzv.errors import RunError
from dpzv.report.terminal import announce, live_progress, say, show_logs
from dpzv.runs.process import Interrupted


def audit(
    config: ConfigPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For audit.json and report.html.")],
    settings: Settings = None,
) -> None:
    """Measure the privacy that a config claims. Exits 1 if the claim is refuted.

    The audit's own keys are set like any other: --set audit.confidence=0.99, or, for the lower
    bound on ε alone, --set audit.parts=bound.
    """
    from dpzv.config.loading import is_finetune, parse_settings, read_toml
    from dpzv.runs.audit_results import Audit

    show_logs()
    overrides = parse_settings(settings or ())
    run_audit: Callable[..., Audit]
    if is_finetune(read_toml(config), overrides):
        from dpzv.audits.language import audit_language as run_audit
    else:
        from dpzv.audits.vertical import audit_vertical as run_audit
    try:
        with live_progress() as progress:
            found = run_audit(config, overrides, out, announce, progress)
    except Interrupted as signal_name:
        raise RunError(
            f"interrupted by {signal_name}. An audit cannot resume. What it had finished, if "
            f"anything, is in {out}."
        ) from None
    say("", *found.summary, f"The audit is in {out}, with report.html")
    if found.verdict == "exceeded":
        raise RunError(found.statement[0])
