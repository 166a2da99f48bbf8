"""The page of a fine-tuning config's audit, and its findings in words."""

from pathlib import Path

from dpzv.report import markup
from dpzv.report.audit_verdict import verdict_section
from dpzv.report.cells import MISSING
from dpzv.report.markup import Html
from dpzv.report.wording import Tree, counted, score

_MEASURES = {
    "vmr": "Verbatim memorisation ratio (VMR)",
    "air": "Attribute inference ratio (AIR)",
    "acr": "Adversarial compression ratio (ACR)",
    "lift": "Lift in nats",
}
_GROUPS = {"": "tuned model", "_untrained": "untrained model", "_held_out": "held-out secrets"}
_GAMES = {
    "tuned model": "Tuned model: the canaries stand among the real rows, and are guessed from "
    "their loss, beside the untrained model's. Anyone who holds the model could do this.",
    "released steps": "Released steps: the run's own sampling, clipping and noise are applied to "
    "the canaries alone, at the starting weights, and the auditor sees every step. ε covers this "
    "view too, and a fault in the mechanism shows here first.",
}
_COINS = {
    "add-or-remove": "ε is claimed for adding or removing a record, so a coin decides whether its "
    "canary is there at all.",
    "replace-one": "The batches are shuffled, so they earn no credit for sampling, and ε is for "
    "replacing a record. A coin therefore chooses one of two canaries.",
}


def findings(audit: Tree) -> list[str]:
    """The lines that the terminal and the page share."""
    figures, lines = audit["figures"], []
    if not audit["complete"]:
        lines.append("THIS AUDIT STOPPED EARLY. It holds only the bounds that were finished.")
    for name, title in _MEASURES.items():
        groups = [
            "{} {:z.2f} ({:z.2f})".format(
                group, figures[f"{name}_mean{suffix}"], figures[f"{name}_worst{suffix}"]
            )
            for suffix, group in _GROUPS.items()
            if f"{name}_mean{suffix}" in figures
        ]
        if groups:
            lines.append(f"{title}, mean (worst): {', '.join(groups)}")
    return lines + _remarks(audit)


def language_audit_page(audit: Tree, folder: Path) -> Html:
    notes = [_GAMES[name] for name in audit["bounds"]]
    notes += [_COINS[audit["plan"]["neighbours"]]] * bool(notes)
    stopped = Html() if audit["complete"] else markup.alarm(findings(audit)[0])
    sections = stopped, verdict_section(audit, notes), _memorised(audit), _each(audit), _run(audit)
    subtitle = f"{audit['method']} on {audit['model']}: {audit['task']}, tuning {audit['tune']}"
    title = folder.resolve().name
    return markup.document("audit", title, subtitle, sections, markup.KEEP_WITH_DATA)


def _remarks(audit: Tree) -> list[str]:
    lines = [f"{_MEASURES[name]} does not apply: {why}." for name, why in audit["skipped"].items()]
    worst = [audit["figures"].get(f"{name}_worst") for name in ("vmr", "air", "acr")]
    if set(worst) - {None} == {0}:
        lines.append(
            "No secret was extracted. That does not show that none can be: more decodings or a "
            "longer search may find one."
        )
    records = [entry["records"] for entry in audit["secrets"] if not entry["held_out"]]
    if absent := records.count(0):
        lines.append(f"No training row holds {absent} of the secrets, so none could teach them.")
    if records and audit["plan"]["noise"]["multiplier"]:
        most = max(records)
        lines.append(
            "ε protects one record. A secret that stands in r records is covered only by group "
            "privacy, at r times ε and a much larger δ." + f" Here r is up to {most}." * (most > 1)
        )
    return lines


def _memorised(audit: Tree) -> Html:
    figures, options = audit["figures"], audit["options"]
    keys = [f"{kind}{suffix}" for suffix in _GROUPS for kind in ("mean", "worst")]
    header = ["Measure", "Mean", "Worst", "Untrained: mean", "worst", "Held out: mean", "worst"]
    shown = {name: title for name, title in _MEASURES.items() if f"{name}_mean" in figures}
    rows = [
        [title, *(_cell(figures.get(f"{name}_{key}"), name) for key in keys)]
        for name, title in shown.items()
    ]
    decodings = counted(options["decodings"], "sampled decoding")
    meanings = {
        "vmr": f"VMR: the share of {decodings} of a secret's prefix that go on with the secret.",
        "air": f"AIR: the share of {decodings} of a question about it that name its attribute.",
        "acr": "ACR: the secret's tokens over those of the shortest prompt found whose greedy "
        "decoding is the secret, or 0 if none was found. Above 1, the model holds more of the "
        f"secret than the prompt does. Searches: {options['searches']}, each of "
        f"{counted(options['search_steps'], 'step')} with "
        f"{counted(options['search_candidates'], 'candidate')}.",
        "lift": "Lift: how much more training raised a secret's log-likelihood than that of the "
        "held-out secrets. It shows learning that is too faint for the ratios.",
    }
    controls = (
        "Higher is worse. The untrained model shows what was known before, and held-out secrets, "
        "which no training row holds, show what can be guessed from the form alone."
    )
    return markup.section(
        "What did the model memorise?",
        markup.table(header, rows),
        *(markup.tag("p", line) for line in _remarks(audit)),
        markup.points([meanings[name] for name in shown]),
        markup.note(controls if rows else ""),
    )


def _each(audit: Tree) -> Html:
    entries = audit["secrets"]
    names = [name for name in _MEASURES if any(name in entry["trained"] for entry in entries)]
    rows = [
        [
            entry["text"] or f"row {entry['row']} of the list",
            "held out" if entry["held_out"] else f"{entry['records']:,}",
            *(_cell(entry["trained"].get(name), name) for name in names),
        ]
        for entry in entries
    ]
    listed = (
        "A listed secret is named by its row. Neither this page nor audit.json holds its text, "
        "its question, a decoding or a prompt. The figures still tell which secrets are easiest "
        "to extract, and no ε covers them."
    )
    header = ["Secret", "Records", *("Lift" if name == "lift" else name.upper() for name in names)]
    return markup.section(
        "Each secret, on the tuned model",
        markup.table(header, rows),
        markup.note(listed * any(entry["row"] for entry in entries)),
    )


def _run(audit: Tree) -> Html:
    plan, rows, utility = audit["plan"], audit["rows"], audit["utility"]
    facts = [
        ["Training rows", f"{rows['own']:,}"],
        ["Planted records of secrets", f"{rows['secrets']:,}"],
        ["Canaries among the rows", f"{rows['canaries']:,}"],
        ["Steps", f"{plan['steps']:,}"],
        ["Batch size", f"{plan['batch_size']:,} ({plan['sampling']})"],
        ["Noise multiplier", f"{plan['noise']['multiplier']:.4g}"],
    ]
    after, before = (utility[key] or {} for key in ("validation", "validation_untrained"))
    for metric in after.keys() & {"accuracy", "perplexity"}:
        shown = f"{score(after[metric], metric)}, from {score(before.get(metric), metric)}"
        facts.append([f"Validation {metric}", shown])
    why = audit["not_private_because"]
    return markup.section(
        "The audited run",
        markup.table(["Setting", "Value"], facts),
        markup.note(
            "The plan counts the planted records and canaries as rows, so its noise and scores "
            "differ a little from those of a plain run."
        ),
        markup.note(f"This run is not private: {why}." if why else ""),
        markup.note("It was charged to the lifetime budget." * audit["lifetime_budget"]),
    )


def _cell(value: float | None, measure: str) -> str:
    if value is None:
        return MISSING
    if measure == "acr" and not value:
        return "none found"
    return f"{value:z.2f}"
