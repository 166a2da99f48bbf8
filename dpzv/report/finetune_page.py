"""The page of one fine-tuning run."""

from pathlib import Path

from dpzv.config import SERVER
from dpzv.config.loading import flatten, read_toml
from dpzv.report import markup, run_plots
from dpzv.report.cells import format_cell
from dpzv.report.markup import Html, note, section
from dpzv.report.run_page import alarms, events_table
from dpzv.report.wording import METRICS, Tree, counted, score
from dpzv.runs.directory import CONFIG_FILE, METRICS_FILE
from dpzv.text import size

_PARTS = ("validation", "test")


def finetune_page(result: Tree, folder: Path) -> Html:
    metric = "accuracy" if result["task"]["classes"] else "log_loss"
    privacy = result["privacy"]
    rows = "{train:,} training, {validation:,} validation and {test:,} test rows"
    return markup.document(
        "fine-tuning run",
        folder.resolve().name,
        f"Method {result['method']} on {result['model']['name']}, with "
        f"{rows.format_map(result['rows'])}.",
        [
            *alarms(privacy),
            _headline(result, metric),
            section("The guarantee", markup.points(privacy["statement"]), events_table(privacy)),
            _scores(result),
            _learning(result, folder, metric),
            _task(result["task"]),
            _plan(result),
            _costs(result),
            _config(folder / CONFIG_FILE),
        ],
        markup.KEEP_WITH_DATA,
    )


def _headline(result: Tree, metric: str) -> Html:
    privacy, part = result["privacy"], "test" if result["test"] else "validation"
    entries = [
        (title, score(result[part + suffix].get(metric), metric), f"{part} {METRICS[metric]}")
        for title, suffix in (("Tuned", ""), ("Untrained", "_untrained"))
        if result[part]
    ]
    if privacy["epsilon"] is None:
        return markup.cards([*entries, ("Privacy", "none", "no ε holds")])
    remark = f"δ = {privacy['delta']:.3g}, {privacy['neighbours']}"
    return markup.cards([*entries, ("Privacy", f"ε = {privacy['epsilon']:.4g}", remark)])


def _scores(result: Tree) -> Html:
    models = {
        f"{part}, {name}": result[part + suffix]
        for part in _PARTS
        for name, suffix in (("untrained", "_untrained"), ("tuned", ""))
        if result[part]
    }
    if not models:
        return section("Scores", note("No rows were held out, so there are no scores."))
    metrics = [metric for metric in METRICS if any(metric in each for each in models.values())]
    rows = [[name, *(score(each.get(m), m) for m in metrics)] for name, each in models.items()]
    remark = {
        "classifier": "The untrained model has a new head, unless it came with one.",
        "next-token": "Log loss is in nats per token.",
    }.get(result["task"]["kind"], "The untrained model answers the same prompt, zero-shot.")
    header = ["rows, model", *(METRICS[metric] for metric in metrics)]
    return section("Scores", markup.table(header, rows), note(remark))


def _learning(result: Tree, folder: Path, metric: str) -> Html:
    """The log holds the steps between the untrained model and the last one."""
    if not result["validation"]:
        return Html()
    evaluations = [
        {"step": 0, "validation": result["validation_untrained"]},
        *run_plots.read_log(folder / SERVER / METRICS_FILE)[0],
        {"step": result["plan"]["steps"], "validation": result["validation"]},
    ]
    plots = (
        run_plots.validation_plot(evaluations, "step", each, None, steps="steps")
        for each in dict.fromkeys((metric, "log_loss"))
    )
    return section("Learning curves", markup.panels(plots))


def _task(task: Tree) -> Html:
    facts = {
        "task": task["kind"],
        "template": task["template"],
        "longest input": counted(task["max_tokens"], "token"),
    }
    words = task["label_words"] or {}
    classes = [[name, *([words[name]] if words else [])] for name in task["classes"]]
    header = ["class", *(["label word"] if words else [])]
    return section("The task", _facts(facts), markup.table(header, classes, 2))


def _plan(result: Tree) -> Html:
    plan, model, party = result["plan"], result["model"], result["parties"][SERVER]
    clip, lost = plan["noise"]["clip"], party["steps_skipped"]
    clipping = "none" if clip is None else f"to norm {clip:g}"
    if plan["adaptive"]:
        clipping = f"to a norm that is adapted privately, and ended at {plan['last_clip']:.4g}"
    batches = (
        "Poisson samples, of on average" if plan["sampling"] == "poisson" else "shuffled, up to"
    )
    facts = {
        "tuned": f"{model['tune']}: {model['tuned_weights']:,} of {model['weights']:,} weights, "
        f"in {model['precision']}",
        "steps": f"{plan['steps']:,}"
        + f", of which {lost:,} were lost in interruptions and stay charged" * bool(lost),
        "batches": f"{batches} {counted(plan['batch_size'], 'row')}",
        "directions": plan["directions"] and f"{plan['directions']:,} a step",
        "clipping": clipping,
        "rate": f"{plan['rate']:.4g}, {'constant' if plan['constant'] else 'decaying'}",
    }
    return section("The plan", _facts(facts))


def _costs(result: Tree) -> Html:
    party = result["parties"][SERVER]
    facts = {
        "device": party["device"],
        "training time": format_cell(result["train_seconds"], "seconds"),
        "peak memory": size(party["peak_memory_bytes"]),
        "peak CUDA memory": party["peak_cuda_bytes"] and size(party["peak_cuda_bytes"]),
    }
    remark = "A peak is that of the whole process, with its imports and all else that it ran."
    return section("Memory and time", _facts(facts), note(remark))


def _config(path: Path) -> Html:
    settings = flatten(read_toml(path)) if path.exists() else {}
    rows = [[key, str(value)] for key, value in settings.items()]
    return section("The config", markup.table(["key", "value"], rows, 2))


def _facts(facts: Tree) -> Html:
    return markup.points(
        [markup.join([markup.tag("b", name), f": {text}"]) for name, text in facts.items() if text]
    )
