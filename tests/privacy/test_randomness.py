import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dpzv.privacy.randomness import SecretRandom


@pytest.mark.parametrize("draw", ["normal", "bulk_normal"])
def test_threads_share_out_one_stream_and_none_gets_anothers_noise(draw):
    def take(random, calls):
        return torch.cat([getattr(random, draw)(8) for _ in range(calls)])

    shared, interval = SecretRandom(insecure_seed=0), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            found = torch.cat(list(threads.map(take, [shared] * 4, [1000] * 4)))
    finally:
        sys.setswitchinterval(interval)
    alone = take(SecretRandom(insecure_seed=0), 4000)
    assert torch.equal(found.sort().values, alone.sort().values)
    assert len(found.unique()) == len(found)
