import pytest
import torch
from finetuning.gradients.language_models import autograd_rows, batch, losses, trainable, unchanged
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dpzv.finetuning.gradients.clipping import GhostRows
from dpzv.finetuning.gradients.ghost import BLOCK, Lookup, Outer, cross_terms, own_terms
from dpzv.finetuning.gradients.tape import Tape


class AlwaysGhost(GhostRows):
    """Tiny weights would otherwise be built, and the ghost norms go untested."""

    def _is_small(self, name, uses):
        return False


class NoCrossTerm(AlwaysGhost):
    def _squared_norms(self, uses):
        return own_terms(uses)


def assert_norms_match_autograd(model, form):
    @settings(max_examples=15, deadline=None, derandomize=True, phases=[Phase.generate])
    @given(
        lengths=st.lists(st.integers(1, 12), min_size=1, max_size=4),
        seed=st.integers(0, 2**31),
        distinct=st.sampled_from([2, 5, 41]),  # few tokens: repeats, and padding_idx in the text
    )
    def holds(lengths, seed, distinct):
        rows = batch(lengths, seed, distinct)
        tape = Tape(model, trainable(model))
        each = tape.forward(lambda: losses(model, rows))
        held = form(trainable(model), each)
        tape.backward(each, held.keep)
        true = autograd_rows(model, rows).norm(dim=1)
        assert ((held.norms() - true).abs() <= 1e-9 * true).all(), "the norms differ"

    holds()


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", ["gpt2", "roberta"])
def test_ghost_norms_equal_those_of_per_example_autograd(family, tied):
    model = unchanged(family, tied)
    assert (model.get_input_embeddings().weight is model.get_output_embeddings().weight) == tied
    assert_norms_match_autograd(model, AlwaysGhost)


@pytest.mark.parametrize("family", ["gpt2", "roberta"])
def test_the_same_test_fails_without_the_cross_term(family):
    with pytest.raises(AssertionError, match="the norms differ"):
        assert_norms_match_autograd(unchanged(family, True), NoCrossTerm)


@pytest.mark.parametrize("kinds", ["O", "L", "OL", "LO", "OO", "LL", "LOLO"])
def test_any_mix_of_uses_gives_the_norm_of_their_sum(kinds):
    torch.manual_seed(0)
    height = BLOCK + 5
    uses, built = [], torch.zeros(3, height, 4, dtype=torch.float64)
    for positions, kind in enumerate(kinds, 2):
        right = torch.randn(3, positions, 4).double()
        tokens = torch.randint(height - 3, height, (3, positions))
        left = torch.randn(3, positions, height).double()
        uses.append(Outer(left, right) if kind == "O" else Lookup(tokens, right))
        left = left if kind == "O" else torch.nn.functional.one_hot(tokens, height).double()
        built += torch.einsum("rtm,rtn->rmn", left, right)
    squares = own_terms(uses) + cross_terms(uses)
    assert torch.allclose(squares, built.square().sum((1, 2)), rtol=1e-9, atol=0)


@pytest.mark.parametrize("size", [1e2, 1e5, 1e8, 1e12])
def test_a_norm_is_never_understated_where_positions_cancel(size):
    """The first two positions cancel exactly, so the true norm is that of the third."""
    torch.manual_seed(0)
    left, right = torch.randn(200, 3, 16), torch.randn(200, 3, 16)
    left[:, :2] = size * left[:, :1]
    right[:, 1] = -right[:, 0]
    true = left[:, 2].double().square().sum(1) * right[:, 2].double().square().sum(1)
    assert (own_terms([Outer(left, right)]) >= true).all()
    apart = [Outer(left[:, part], right[:, part]) for part in ([0, 2], [1])]
    assert (own_terms(apart) + cross_terms(apart) >= true).all()
