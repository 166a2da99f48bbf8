"""Made-up reviews in the words of `tiny`, and fine-tuning configs for them."""

import csv
import random

import tiny

from dpzv.finetuning.config import build_finetune
from dpzv.runs.process import Interrupted

WORDS = {"bad": "terrible", "good": "great"}


def rows(count=120, seed=0):
    draw = random.Random(seed)
    made = []
    for number in range(count):
        label = ["bad", "good"][number % 2]
        words = draw.choices(tiny.PLAIN[:6], k=draw.randint(1, 5))
        words += draw.choices(tiny.GOOD if label == "good" else tiny.BAD, k=3)
        made.append((" ".join(words), label))
    return made


def write(path, made):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *made])
    return path


def tree(folder, family="roberta", task="prompt"):
    """Writes a model and its data into `folder`, unless they are there."""
    if not (folder / family).exists():
        tiny.save(folder / family, family)
    if not (folder / "train.csv").exists():
        write(folder / "train.csv", rows())
        write(folder / "test.csv", rows(40, seed=1))
    data = {"train": str(folder / "train.csv"), "test": str(folder / "test.csv")}
    data |= {"text": "text"} if task == "next-token" else {"label": "label"}
    made = {"task": task, "device": "cpu", "model": {"name": str(folder / family)}, "data": data}
    made["train"] = {"steps": 3, "batch_size": 16, "evaluations": 0}
    if task == "prompt":
        made["prompt"] = {"template": "{text} It was {mask} .", "label_words": WORDS}
    return made


def config(folder, settings=None, family="roberta", task="prompt"):
    return build_finetune(tree(folder, family, task), settings)


def stop_at(step):
    """A `report` that interrupts the run after that many steps."""

    def report(progress):
        if progress.phase == "training" and progress.done == step:
            raise Interrupted("a test")

    return report
