"""DP-SGD's noise reaches a GPU in few copies, and is the noise that a CPU would get."""

import pytest
import torch

from dpzv.privacy import staging
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.staging import StagedNoise

SIZES = [70_001, 5, 0, 300_000, 768, 768, 131_072]


def drawn(device):
    staged = StagedNoise(SecretRandom(0), SIZES, torch.device(device))
    return torch.cat([noise for size in SIZES for _, noise in staged.beside(torch.empty(size))])


def test_a_cpu_gets_the_generators_draws_in_blocks():
    random = SecretRandom(0)
    blocks = (block for size in SIZES for block in torch.empty(size).split(2**15))
    assert torch.equal(drawn("cpu"), torch.cat([random.bulk_normal(len(b)) for b in blocks]))


def test_a_gpu_gets_the_same_draws_in_few_pinned_copies_that_do_not_block(monkeypatch):
    expected, copies = drawn("cpu"), []

    class Pinned(torch.Tensor):
        def to(self, device, non_blocking=False):
            copies.append((len(self), device.type, non_blocking))
            return self.as_subclass(torch.Tensor).clone()

    def empty(size, pin_memory=False, **options):
        made = torch.zeros(size, **options)
        return made.as_subclass(Pinned) if pin_memory else made

    monkeypatch.setattr(staging, "_PIECE", 2**18)
    monkeypatch.setattr(torch, "empty", empty)
    assert torch.equal(drawn("cuda:0"), expected)
    assert copies == [(size, "cuda", True) for size in (70_006, 2**18, 170_464)]


@pytest.mark.gpu
def test_a_release_on_a_gpu_is_the_cpus():
    def release(device):
        weights = [torch.empty(size, device=device) for size in (3 * 2**22 + 1, 7, 2**22, 100)]
        mechanism = GaussianMechanism(Noise(clip=1.0, multiplier=2.0), SecretRandom(0))
        return torch.cat(list(mechanism.gradient_sum([], weights))).cpu()

    assert torch.equal(release("cuda:0"), release("cpu"))
