"""What a fine-tuning run says about itself: `result.json`, and the card beside the model."""

from typing import Any

from dpzv.config import SERVER
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Corpus
from dpzv.finetuning.hyperparameters import Hyperparameters
from dpzv.finetuning.plan import SinglePlan
from dpzv.finetuning.trainer import Trainer
from dpzv.finetuning.training import TrainingLoop
from dpzv.runs.usage import measure_usage


def card(trainer: Trainer, plan: SinglePlan) -> dict[str, Any]:
    """How to use the model, and its guarantee. It may be published with the weights."""
    config, prompted = trainer.config, trainer.config.chosen_task == "prompt"
    return {
        "method": config.method,
        "task": {
            "kind": config.chosen_task,
            "classes": trainer.corpus.classes,
            "template": config.template if prompted else None,
            "label_words": config.label_words if prompted else None,
            "label_tokens": trainer.model.processor.label_tokens or None,
            "max_tokens": trainer.model.processor.max_tokens,
        },
        "privacy": {
            "epsilon": plan.epsilon,
            "epsilon_claimed": config.privacy.epsilon
            if config.noisy and plan.epsilon is None
            else None,
            "delta": plan.delta,
            "neighbours": plan.neighbours,
            "protects": "nothing" if plan.epsilon is None else "records",
            "private": plan.epsilon is not None,
            "not_private_because": config.why_not_private,
            "events": [event.model_dump() for event in plan.events(plan.steps)],
            "statement": _statement(config, trainer.corpus, plan),
        },
    }


def describe(
    trainer: Trainer, hyperparameters: Hyperparameters, training: TrainingLoop, clip: float | None
) -> dict[str, Any]:
    """The rest of `result.json`, but for the scores. Call it before the trainable is settled."""
    config, weights = trainer.config, trainer.trainable.weights.values()
    return {
        "kind": "finetune",
        "train_seconds": training.seconds,
        "rows": {split: len(rows) for split, rows in trainer.corpus.splits.items()},
        "model": {
            "name": config.model.name,
            "tune": config.chosen_tune,
            "precision": config.model.precision,
            "weights": sum(weight.numel() for weight in trainer.model.module.parameters()),
            "tuned_weights": sum(weight.numel() for weight in weights),
        },
        "plan": hyperparameters.plan.model_dump(exclude={"epsilon"})
        | hyperparameters.model_dump(exclude={"plan"})
        | {"last_clip": clip},
    }


def party(trainer: Trainer, training: TrainingLoop) -> dict[str, Any]:
    usage = measure_usage(trainer.model.device).model_dump(
        exclude={"upload_epsilon", "upload_delta"}
    )
    steps = {"steps": training.updates, "steps_skipped": training.step - training.updates}
    return {SERVER: usage | steps | {"bytes_sent": 0, "bytes_received": 0}}


def _statement(config: FinetuneConfig, corpus: Corpus, plan: SinglePlan) -> list[str]:
    if plan.epsilon is None:
        return [f"This model is not private: {config.why_not_private}. It may reveal its rows."]
    change = "adding or removing" if plan.sampling == "poisson" else "replacing"
    lines = [
        f"The tuned weights are ({plan.epsilon:.4g}, {plan.delta:.3g})-DP with respect to {change} "
        "one training record, its text and its label. A secret that stands in several records, or "
        "in the pretraining data, is protected less or not at all.",
        "Public: the number of training rows, the class names, the prompt and the config. Not "
        "covered: the validation and test rows, every score, cached states, and timing.",
    ]
    if plan.sampling == "shuffle":
        lines.append("The batches are shuffled, so the accounting takes no credit for sampling.")
    if config.data.shots:
        lines.append(
            f"Choosing {config.data.shots} rows of each class read the labels, and is outside ε. "
            "The guarantee is for the chosen rows."
        )
    if config.data.train_rows:
        lines.append(
            "The guarantee is for the rows that data.train_rows chose, not for the choice."
        )
    if not corpus.classes_stated:
        lines.append("The class names were read from the data. State data.classes to avoid that.")
    return lines
