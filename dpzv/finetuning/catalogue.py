"""Default prompts for the known data sets. All three are GLUE's (Wang et al., arXiv 1804.07461)."""

from typing import NamedTuple

from dpzv.data.catalogue import DATASETS, Texts


class Known(NamedTuple):
    template: str
    label_words: dict[str, str]  # by class, in the order of the hub's numbers
    validation_fraction: float


KNOWN = {
    "sst2": Known("{sentence} It was {mask}.", {"0": "terrible", "1": "great"}, 0.015),
    "qnli": Known(
        "{sentence} {question} Does the text answer the question? {mask}.",
        {"entailment": "Yes", "not_entailment": "No"},
        0.05,
    ),
    "qqp": Known(
        "{question1} {question2} Do both ask the same? {mask}.", {"0": "No", "1": "Yes"}, 0.05
    ),
}


def layout(name: str) -> Texts:
    """A known data set's columns, and its name on the hub."""
    found = DATASETS[name]
    assert isinstance(found, Texts)
    return found
