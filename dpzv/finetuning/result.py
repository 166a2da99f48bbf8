"""What a fine-tuning run says about itself: `result.json`, and the card beside the model."""

from collections.abc import Mapping

from dpzv.config import SERVER
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.corpus import Corpus
from dpzv.finetuning.optimisers import FirstOrderOptimiser, Optimiser
from dpzv.finetuning.plan import Hyperparameters, SinglePlan
from dpzv.finetuning.saving import MODEL_FOLDER
from dpzv.finetuning.trainer import Trainer, TrainingLoop
from dpzv.runs.results import (
    ClipExcess,
    Event,
    FinetunePlan,
    FinetuneResult,
    LanguageTask,
    Metrics,
    ModelCard,
    Party,
    Privacy,
    Rows,
    TunedModel,
)
from dpzv.runs.usage import measure_usage


def model_card(trainer: Trainer, plan: SinglePlan) -> ModelCard:
    config, processor = trainer.config, trainer.model.processor
    prompted, private = config.chosen_task == "prompt", plan.epsilon is not None
    return ModelCard(
        method=config.method,
        task=LanguageTask(
            kind=config.chosen_task,
            classes=list(trainer.corpus.classes),
            template=config.template if prompted else None,
            label_words=config.label_words if prompted else None,
            label_tokens=processor.label_tokens or None,
            max_tokens=processor.max_tokens,
        ),
        privacy=Privacy(
            epsilon=plan.epsilon,
            epsilon_claimed=config.privacy.epsilon if config.noisy and not private else None,
            delta=plan.delta,
            neighbours=plan.neighbours,
            protects="records" if private else "nothing",
            private=private,
            not_private_because=config.why_not_private,
            events=[Event.of(event) for event in plan.events(plan.steps)],
            statement=_statement(config, trainer.corpus, plan),
        ),
    )


def finetune_result(
    card: ModelCard,
    trainer: Trainer,
    hyperparameters: Hyperparameters,
    loop: TrainingLoop,
    untrained: Mapping[str, Metrics],
    tuned: Mapping[str, Metrics],
    checksums: dict[str, str] | None,
) -> FinetuneResult:
    """The scores are by split, and `checksums` are the saved model's, if there is one."""
    config, usage = trainer.config, measure_usage(trainer.model.device)
    plan = hyperparameters.plan.model_dump(exclude={"epsilon"})
    plan |= hyperparameters.model_dump(exclude={"plan"}) | {"last_clip": loop.optimiser.clip}
    party = Party(
        pid=usage.pid,
        device=usage.device,
        peak_memory_bytes=usage.peak_memory_bytes,
        peak_cuda_bytes=usage.peak_cuda_bytes,
        steps=loop.updates,
        steps_skipped=loop.step - loop.updates,
        bytes_sent=0,
        bytes_received=0,
    )
    return FinetuneResult(
        kind="finetune",
        method=card.method,
        task=card.task,
        privacy=card.privacy,
        train_seconds=loop.seconds,
        rows=Rows(**{split: len(rows) for split, rows in trainer.corpus.splits.items()}),
        model=TunedModel(
            name=config.model.name,
            tune=config.chosen_tune,
            precision=config.model.precision,
            weights=trainer.model.weight_count,
            tuned_weights=sum(weight.numel() for weight in trainer.trainable.weights.values()),
            folder=None if checksums is None else f"{SERVER}/{MODEL_FOLDER}",
            checksums=checksums,
        ),
        plan=FinetunePlan.model_validate(plan),
        validation_untrained=untrained["validation"],
        test_untrained=untrained["test"],
        validation=tuned["validation"],
        test=tuned["test"],
        # Scripts read these keys in every result. With one party there is no other head to refit.
        validation_refit=tuned["validation"],
        test_refit=tuned["test"],
        parties={SERVER: party},
        clip_excess=_clip_excess(loop.optimiser),
    )


def _clip_excess(optimiser: Optimiser) -> ClipExcess | None:
    if not isinstance(optimiser, FirstOrderOptimiser) or optimiser.unsound is None:
        return None
    rows, beyond, total, largest = optimiser.unsound.tally.tolist()
    divisor = max(rows, 1)
    return ClipExcess(
        rows=rows, share_beyond=beyond / divisor, mean=total / divisor, largest=largest
    )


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
