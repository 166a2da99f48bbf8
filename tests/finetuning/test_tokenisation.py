"""Templates, and what a long or odd text may not do to them."""

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from dpzv.errors import InputError
from dpzv.finetuning.tokenisation import PromptTemplate

TOKENIZER = tiny.tokenizer()


TEXTS = st.lists(st.sampled_from([*tiny.WORDS, "{mask}", "é", "\n"]), max_size=40).map(" ".join)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(TEXTS, TEXTS)
def test_no_text_cuts_off_the_mask_or_adds_one(first, second):
    template = PromptTemplate("{a} ? {mask} , {b} .", TOKENIZER, True, 12)
    ((tokens, slot, _),) = template.encode([(first, second)])
    words = [tiny.WORDS[token] for token in tokens]
    assert len(words) <= 12
    assert words[slot - 1 : slot + 2] == ["?", "<mask>", ","]
    assert (words[0], words[-2:]) == ("<s>", [".", "</s>"])
    assert [words.count(word) for word in ("<s>", "<mask>", "</s>", "<pad>")] == [1, 1, 1, 0]


def test_the_longer_text_of_a_pair_is_cut_first():
    template = PromptTemplate("{a} {b} was {mask}", tiny.tokenizer(False), False, 6)
    ((tokens, slot, cut),) = template.encode([("the film " * 9, "very dull")])
    assert [tiny.WORDS[token] for token in tokens] == ["the", "film", "the", "very", "dull", "was"]
    assert (slot, cut) == (5, True)


def test_a_causal_model_refuses_text_after_the_mask():
    with pytest.raises(InputError, match=r"cannot see \{b\}"):
        PromptTemplate("{a} {mask} {b}", tiny.tokenizer(False), False, 12)
