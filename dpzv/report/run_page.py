"""The page of one run."""

from pathlib import Path

from dpzv import storage
from dpzv.report import markup, run_plots
from dpzv.report.cells import MISSING, format_cell
from dpzv.report.markup import Html, note, section
from dpzv.report.wording import HEAD_TITLES, HEADS, METRICS, Tree, counted, score
from dpzv.runs.directory import METRICS_FILE, RESULT_FILE
from dpzv.text import size

_CONTROL_FOLDER = "frozen.control"
_MOST_LAGS = 12


def run_page(result: Tree, folder: Path) -> Html:
    path = folder / _CONTROL_FOLDER / RESULT_FILE
    control = storage.read_json(path) if path.exists() else None
    part = "test" if result["test"] else "validation"
    metric = next((m for m in ("rmse", "auc") if m in result[part]), "accuracy")
    rows = "{train:,} training, {validation:,} validation and {test:,} test rows"
    return markup.document(
        "run",
        folder.resolve().name,
        f"Method {result['method']}, on {rows.format_map(result['rows'])}. "
        f"Training took {format_cell(result['train_seconds'], 'seconds')}.",
        [
            *alarms(result["privacy"]),
            _headline(result, part, metric),
            _guarantee(result),
            _scores(result, control, part),
            _worth(result, control, part, metric),
            _learning(folder, control, metric),
            _calibration(result),
            _traffic(result["parties"]),
            _staleness(result.get("staleness")),
            _rows(result),
            section("Notices", markup.points(_notices(result))),
        ],
    )


def alarms(privacy: Tree) -> list[Html]:
    true, claimed, lines = privacy["epsilon"], privacy.get("epsilon_claimed"), []
    if true is None:
        why = privacy.get("not_private_because") or "no ε holds"
        lines.append(f"This run is NOT private: {why}.")
    if claimed is not None:
        truth = "no ε holds" if true is None else f"that is {true:.4g}"
        lines.append(f"The claimed ε = {claimed:.4g} is NOT the true ε: {truth}.")
    return [markup.alarm(line) for line in lines]


def _headline(result: Tree, part: str, metric: str) -> Html:
    privacy, server = result["privacy"], result["parties"]["server"]
    entries = [
        (HEAD_TITLES[head], score(scores.get(metric), metric), f"{part} {METRICS[metric]}")
        for head, suffix in HEADS.items()
        if (scores := result.get(part + suffix))
    ]
    if privacy["epsilon"] is None:
        entries.append(("Privacy", "none", "no ε holds"))
    else:
        remark = f"δ = {privacy['delta']:g}, for {privacy['protects']}"
        entries.append(("Privacy", f"ε = {privacy['epsilon']:.4g}", remark))
    if len(result["parties"]) > 1:
        down = f"and {size(server['bytes_sent'])} down"
        entries.append(("Training traffic", f"{size(server['bytes_received'])} up", down))
    return markup.cards(entries)


def _guarantee(result: Tree) -> Html:
    privacy, parties = result["privacy"], result["parties"]
    lines = list(privacy.get("statement") or ())
    if privacy.get("label_epsilon") is not None:
        lines.append(f"The labels were randomised once, at ε = {privacy['label_epsilon']:.4g}.")
    lines += [
        f"The uploads of {name} have noise of their own: ε = {party['upload_epsilon']:.4g} and "
        f"δ = {party['upload_delta']:g} against the server."
        for name, party in parties.items()
        if party.get("upload_epsilon") is not None
    ]
    if exposed := [name for name, party in parties.items() if party.get("uploads_reveal_columns")]:
        lines.append(
            f"The uploads of {', '.join(exposed)} hold enough measurements to reveal their "
            "columns to the server exactly."
        )
    return section("The guarantee", markup.points(lines), events_table(privacy))


def events_table(privacy: Tree) -> Html:
    events = [
        [
            e.get("name", MISSING),
            f"{e['noise_multiplier']:.5g}",
            f"{e['count']:,}",
            f"{e['rate']:.4g}",
        ]
        for e in privacy["events"]
    ]
    legend = "Each row bore at most these Gaussian releases. Rate 1 means no credit for sampling."
    header = ["release", "noise multiplier", "count per row", "sampling rate"]
    return markup.join([markup.table(header, events), note(legend if events else "")])


def _rivals(result: Tree) -> dict[str, Tree]:
    comparison = result.get("comparison") or {}
    guess = "Mean guess" if comparison.get("metric") == "rmse" else "Majority guess"
    names = {"server_alone": "Server alone", "guess": guess}
    return {name: comparison[key] for key, name in names.items() if comparison.get(key)}


def _scores(result: Tree, control: Tree | None, part: str) -> Html:
    models = {HEAD_TITLES[head]: result.get(part + suffix) for head, suffix in HEADS.items()}
    if control is not None:
        models |= {f"Frozen control, {h} head": control[part + s] for h, s in HEADS.items()}
    if not (metrics := [metric for metric in METRICS if metric in result[part]]):
        return section("Scores", note("No rows were held out, so there are no scores."))
    rows = [
        [name, *(score(scores.get(metric), metric) for metric in metrics)]
        for name, scores in (models | _rivals(result)).items()
        if scores
    ]
    header = ["model", *(METRICS[metric] for metric in metrics)]
    return section(f"Scores on {part} rows", markup.table(header, rows))


def _worth(result: Tree, control: Tree | None, part: str, metric: str) -> Html:
    def gain(value: float | None) -> str:
        if value is None:
            return MISSING
        return f"{100 * value:+.1f}" if metric == "accuracy" else f"{value:+.4f}"

    rows, notes, rivals = [], [], _rivals(result)
    for name, rival in rivals.items():
        low, high, verdict = rival["low"], rival["high"], "undefined on these rows"
        if low is not None:
            verdict = "better" if low > 0 else "worse" if high < 0 else "no clear gain"
        interval = f"{gain(low)} to {gain(high)}"
        rows.append(
            [
                f"Refit head against the {name.lower()}",
                markup.tag("b", verdict),
                gain(rival["gain"]),
                interval,
            ]
        )
    if rivals:
        notes.append("Intervals come from a paired bootstrap of the test rows.")
    if rivals and "Server alone" not in rivals:
        notes.append("The server has no columns of its own, so alone it could only guess.")
    for head, suffix in HEADS.items() if control else ():
        ours, theirs = (run[part + suffix].get(metric) for run in (result, control or {}))
        if ours is not None and theirs is not None:
            lead = gain(theirs - ours if metric == "rmse" else ours - theirs)
            rows.append(
                [f"{head.capitalize()} head against frozen encoders", "one run each", lead, MISSING]
            )
    unit = {"accuracy": "accuracy, points", "auc": "AUC", "rmse": "RMSE (a fall)"}[metric]
    header = ["comparison", "verdict", f"gain in {unit}", "95% interval"]
    return section(
        "Was collaborating worth it?", markup.table(header, rows, 2), note(" ".join(notes))
    )


def _learning(folder: Path, control: Tree | None, metric: str) -> Html:
    evaluations, losses = run_plots.read_log(folder / "server" / METRICS_FILE)
    frozen = control["validation"].get(metric) if control else None
    plots = [run_plots.validation_plot(evaluations, x, metric, frozen) for x in ("step", "bytes")]
    shown = markup.panels([*plots, run_plots.loss_plot(losses)])
    return section("Learning curves", shown or note("This run logged too few steps for a curve."))


def _calibration(result: Tree) -> Html:
    if not (curves := result.get("calibration")):
        return Html()
    classes = result["task"]["classes"]
    subject = f"the class “{classes[1]}”" if len(classes) == 2 else "the likeliest class"
    return section(
        "Calibration",
        note(f"For {subject}, on test rows. The diagonal is perfect. Larger marks hold more rows."),
        markup.panels(run_plots.calibration_plot(h, curves[h]) for h in HEADS if curves.get(h)),
    )


def _traffic(parties: Tree) -> Html:
    charted = {
        "bytes_sent": "sent",
        "bytes_received": "received",
        "peak_memory_bytes": "peak memory",
        "peak_cuda_bytes": "peak CUDA memory",
    }
    columns = {k: v for k, v in charted.items() if any(p.get(k) for p in parties.values())}
    rows = [
        [name, "lost" if party.get("lost") else party["device"] or MISSING]
        + [format_cell(party.get(key), "count") for key in ("steps", "steps_skipped")]
        + [size(party.get(key)) for key in columns]
        + [
            size(sum(party.get(f"{purpose}_bytes_{side}", 0) for side in ("sent", "received")))
            for purpose in ("evaluation", "setup")
        ]
        for name, party in parties.items()
    ]
    text = "Sent and received count training. Evaluation and set-up count both ways. "
    if len(parties) > 1 and len({party["pid"] for party in parties.values()}) == 1:
        text += "All parties shared one process, so each peak is that of all together."
    else:
        text += "A peak is that of the party's whole process."
    header = ["party", "device", "steps", "skipped", *columns.values(), "evaluation", "set-up"]
    charts = (
        markup.bars(
            title[0].upper() + title[1:],
            [(name, party.get(key), size(party.get(key))) for name, party in parties.items()],
        )
        for key, title in columns.items()
    )
    return section(
        "Bytes and memory", markup.table(header, rows, 2), note(text), markup.panels(charts)
    )


def _staleness(staleness: Tree | None) -> Html:
    if not staleness or not staleness["counts"]:
        return Html()
    width, total = staleness["max"] // _MOST_LAGS + 1, sum(staleness["counts"].values())
    bins = dict.fromkeys(range(0, staleness["max"] + 1, width), 0)
    for lag, count in staleness["counts"].items():
        bins[int(lag) // width * width] += count
    entries = [
        (str(low) if width == 1 else f"{low} to {low + width - 1}", n, f"{n / total:.1%}")
        for low, n in bins.items()
    ]
    bound = "no bound" if staleness["bound"] is None else f"a bound of {staleness['bound']:g}"
    return section(
        "Staleness",
        note(
            f"When it was answered, a client was on average {staleness['mean']:.2f} steps ahead of "
            f"the slowest one, and at most {staleness['max']:,}, with {bound}."
        ),
        markup.panels([markup.bars("Share of replies, by steps ahead", entries)]),
    )


def _rows(result: Tree) -> Html:
    held = {name: party for name, party in result["parties"].items() if party.get("rows")}
    rows = [
        [name, f"{p['rows']:,}", f"{p['rows_lost']:,}", f"{p['rows_lost'] / p['rows']:.1%}"]
        for name, p in held.items()
    ]
    if unlabelled := result["rows"].get("unlabelled"):
        text = f"{counted(unlabelled, 'row')} had no label."
    elif held and not any(party["rows_lost"] for party in held.values()):
        return section("Rows lost", note("None: every party's rows were matched and used."))
    else:
        text = ""
    header = ["party", "rows held", "rows lost", "share lost"]
    return section("Rows lost", markup.table(header, rows), note(text))


def _notices(result: Tree) -> list[str]:
    return [text for text in (result.get("method_reason"), *result.get("notices", ())) if text]
