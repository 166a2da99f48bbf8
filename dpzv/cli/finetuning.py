"""`dpzv finetune`."""

from pathlib import Path
from typing import TYPE_CHECKING

from dpzv.cli.options import ConfigPath, Out, Resume, Settings, run_directory
from dpzv.report.terminal import live_progress, say, say_table, show_logs
from dpzv.text import figure, size

if TYPE_CHECKING:
    from dpzv.runs.results import FinetuneResult

_METRICS = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "log_loss": "log loss",
    "perplexity": "perplexity",
}


def finetune(
    config: ConfigPath, settings: Settings = None, out: Out = None, resume: Resume = False
) -> None:
    """Fine-tune a language model on one party's text, with DPZero or DP-SGD."""
    from dpzv.config import parse_settings
    from dpzv.finetuning.config import load_finetune

    show_logs()
    out = run_directory(out, resume, config.stem)
    loaded = load_finetune(config, parse_settings(settings or ()))
    from dpzv.finetuning import running

    with live_progress() as report:
        result = running.finetune(loaded, out, resume, report)
    _show(result, out)


def _show(result: "FinetuneResult", out: Path) -> None:
    model, party = result.model, result.parties["server"]
    say(
        "",
        f"Method {result.method} tuned {model.tuned_weights:,} of {model.weights:,} "
        f"weights ({model.tune}) on {result.rows.train:,} rows: {party.steps:,} steps "
        f"in {result.train_seconds:.1f} s, with a peak of {size(party.peak_memory_bytes or 0)}.",
        *(f"- {text}" for text in result.privacy.statement),
        "",
    )
    scores = {
        f"{part}, {name}": getattr(result, part + suffix)
        for part in ("validation", "test")
        for name, suffix in (("untrained", "_untrained"), ("tuned", ""))
        if getattr(result, part)
    }
    if keys := [key for key in _METRICS if any(key in found for found in scores.values())]:
        rows = ([name, *(figure(found.get(key)) for key in keys)] for name, found in scores.items())
        say_table(["rows, model", *(_METRICS[key] for key in keys)], rows)
    if party.steps_skipped:
        say(f"{party.steps_skipped:,} steps were lost in interruptions, and stay charged.")
    say(f"The run is in {out}")
    if model.folder:
        say(f"The model is in {out / model.folder}, and loads with from_pretrained")
