import cmath
import math
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from dpzv.privacy.clipping import clip_rows, clipped_outer_sum, clipped_sum
from dpzv.privacy.mechanisms import GaussianMechanism, keep_probability, randomised_labels
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom

WILD = st.lists(st.floats(width=32), min_size=6, max_size=6)  # NaN and inf among them
RELEASES = {
    "sum": lambda mechanism, rows: mechanism.sum(rows),
    "each_row": lambda mechanism, rows: mechanism.each_row(rows),
    "outer_sum": lambda mechanism, rows: mechanism.outer_sum(
        [(part[:, :2], part[:, 2:]), (part[:, :1], part[:, 3:])] for part in rows.split(3)
    ),
}


def mechanism(clip, multiplier, seed=0):
    return GaussianMechanism(Noise(clip=clip, multiplier=multiplier), SecretRandom(seed))


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)
@settings(max_examples=100, deadline=None, derandomize=True)
@given(one=WILD, other=WILD, clip=st.floats(0.01, 100))
def test_replacing_a_row_moves_a_release_by_at_most_twice_the_clip(release, one, other, clip):
    rest = 10 * torch.randn(7, 6, generator=torch.Generator().manual_seed(0))
    left, right = (
        release(mechanism(clip, 0), torch.cat([rest, torch.tensor([row])])) for row in (one, other)
    )
    assert (left - right).norm() <= 2 * clip * (1 + 1e-12)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_row_contributes_nothing(bad):
    rows = torch.tensor([[3.0, 4.0], [bad, 1.0]])
    assert clipped_sum(rows, 1.0).tolist() == pytest.approx([0.6, 0.8])
    assert clipped_sum(rows, None).tolist() == [3.0, 4.0]
    assert clip_rows(rows, 1.0)[1].tolist() == [0, 0]
    layers = [(rows, torch.ones(2, 1)), (torch.zeros(2, 1), torch.ones(2, 1))]
    assert clipped_outer_sum(layers, 1.0).tolist() == pytest.approx([0.6, 0.8, 0])


def test_factored_clipping_equals_clipping_the_built_gradients():
    torch.manual_seed(0)
    layers = [(torch.randn(9, 3).double(), torch.randn(9, n).double()) for n in (4, 2)]
    built = torch.cat([torch.einsum("ri,rj->rij", *pair).flatten(1) for pair in layers], 1)
    scaled = built * (3 / built.norm(dim=1, keepdim=True)).clamp(max=1)
    assert torch.allclose(clipped_outer_sum(layers, 3.0), scaled.sum(0))


@pytest.mark.parametrize("name", RELEASES)
def test_noise_has_the_planned_size_and_shape(name):
    rows = torch.zeros(4, 10_000)
    noise = RELEASES[name](mechanism(0.5, 6.0), rows).flatten().numpy()
    assert noise.std() == pytest.approx(3.0, rel=0.025)
    assert stats.kstest(noise / 3.0, "norm").pvalue > 0.01
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.04


def test_releases_lie_on_a_public_grid_without_negative_zero():
    values = mechanism(1.0, 3.0).sum(torch.rand(1, 200_000))
    assert values.dtype == torch.float64
    assert torch.equal(values * 2**8, (values * 2**8).round())  # 2^-8 is nearest to 3/1024
    assert not torch.equal(values * 2**7, (values * 2**7).round())
    assert (values == 0).any()
    assert not values[values == 0].signbit().any()


def test_bulk_normals_are_independent_and_normal_far_into_the_tails():
    random = SecretRandom(0)
    blocks = np.array([random.bulk_normal(2**15).numpy() for _ in range(128)])
    draws = blocks.ravel()
    assert stats.kstest(draws[::5], "norm").pvalue > 0.01
    assert draws.var() == pytest.approx(1, abs=0.003)
    for edge in 1, 2, 3, 4:
        for side in draws, -draws:
            beyond = int((side > edge).sum())
            assert stats.binomtest(beyond, len(side), stats.norm.sf(edge)).pvalue > 0.001
    first, second = (half.ravel() for half in np.split(blocks, 2, axis=1))  # one radius a pair
    for power in 1, 2:
        assert abs(np.corrcoef(first**power, second**power)[0, 1]) < 0.003
    assert [len(random.bulk_normal(count)) for count in (0, 1, 7)] == [0, 1, 7]


@pytest.mark.parametrize("radius", [0, 1, 2**40, 2**62, 2**63 - 1])
@pytest.mark.parametrize("angle", [-(2**63), -(2**62), 0, 12345 * 2**48, 2**63 - 1])
def test_bulk_normals_follow_box_and_muller_at_the_extremes(radius, angle):
    random = SecretRandom(0)
    random._stream = SimpleNamespace(update=lambda _: struct.pack("<qq", radius, angle))
    expected = cmath.rect(math.sqrt(-2 * math.log((radius + 0.5) / 2**63)), math.pi * angle / 2**63)
    assert complex(*random.bulk_normal(2).tolist()) == pytest.approx(expected, abs=1e-13)


def test_noise_is_keyed_by_the_operating_system_alone():
    def draws(seed=None):
        torch.manual_seed(0)
        np.random.seed(0)
        return SecretRandom(seed).normal(8).tolist()

    assert draws() != draws()
    assert draws(5) == draws(5) != draws(6)


def test_poisson_samples_are_independent_and_padded_to_one_size():
    random = SecretRandom(0)
    samples = [random.padded_sample(2000, 0.1) for _ in range(600)]
    sizes = np.array([mask.sum() for _, mask in samples])
    assert len({len(rows) for rows, _ in samples}) == 1
    assert sizes.mean() == pytest.approx(200, abs=2)
    assert sizes.var() == pytest.approx(180, rel=0.2)  # a fixed-size sample would have none
    counts = np.bincount(np.concatenate([rows[mask] for rows, mask in samples]), minlength=2000)
    assert counts.var() == pytest.approx(600 * 0.1 * 0.9, rel=0.15)
    assert random.padded_sample(50, 1.0)[1].all()


@pytest.mark.parametrize(("epsilon", "classes"), [(0.5, 2), (1.0, 10), (3.0, 4)])
def test_randomised_response_has_the_stated_likelihood_ratio(epsilon, classes):
    random = SecretRandom(0)
    chances = np.array(
        [
            np.bincount(randomised_labels(torch.full((200_000,), true), classes, epsilon, random))
            / 200_000
            for true in (0, 1)
        ]
    )
    assert np.abs(np.log(chances[0] / chances[1])).max() == pytest.approx(epsilon, abs=0.05)
    assert chances[0, 0] == pytest.approx(keep_probability(epsilon, classes), abs=0.005)
    assert np.ptp(chances[0, 1:]) < 0.005
