import itertools

import numpy as np
import pytest

from dpzv.data.dataset import make_keys
from dpzv.data.split import split
from dpzv.errors import InputError


def test_the_split_depends_on_the_seed_and_the_ids_alone():
    keys = make_keys(map(str, range(100)))
    ordered, counts = split(keys, 0, 0.1, 0.2)
    assert (counts.train, counts.validation, counts.test) == (70, 10, 20)
    assert ordered == split(keys[::-1], 0, 0.1, 0.2)[0] != split(keys, 1, 0.1, 0.2)[0]
    assert sorted(ordered) == sorted(keys)
    given = make_keys([], ["1", "2"])
    assert split(given + keys, 0, 0.1, 0.2)[0][-2:] == given


def test_a_row_limit_thins_both_files_alike():
    keys = make_keys(map(str, range(800)), map(str, range(200)))
    kept, counts = split(keys, 0, 0.1, 0.2, most=100)
    assert (counts.train, counts.validation, counts.test) == (72, 8, 20)
    assert [key[0] for key in kept] == ["m"] * 80 + ["t"] * 20
    assert split(keys, 0, 0.1, 0.2, most=1000) == split(keys, 0, 0.1, 0.2)


@pytest.mark.parametrize("seed", range(20))
def test_a_split_by_date_keeps_dates_together_and_rows_in_their_seeded_order(seed):
    random = np.random.default_rng(seed)
    keys = [f"m{row}" for row in range(200)]
    days = np.r_[0, 1, 2, random.geometric(random.uniform(0.005, 0.9), 197)]
    times = dict(zip(keys, days.tolist(), strict=True))
    found, counts = split(keys, seed, 0.1, 0.2, times=times)
    parts = np.split(np.array(found), [counts.train, counts.train + counts.validation])
    assert sorted(found) == sorted(keys)
    for earlier, later in itertools.pairwise(parts):
        assert max(map(times.get, earlier)) < min(map(times.get, later))
    usual = split(keys, seed, 0.1, 0.2)[0]
    for part in parts:
        assert part.tolist() == [key for key in usual if key in part]


def test_distinct_dates_give_the_usual_counts_and_a_test_file_stays_the_test():
    keys = [f"m{row}" for row in range(100)]
    times = {key: -row for row, key in enumerate([*keys, "t0"])}
    assert split(keys, 0, 0.1, 0.2, times=times)[1] == split(keys, 0, 0.1, 0.2)[1]
    found, counts = split([*keys, "t0"], 0, 0.1, 0.2, times=times)
    assert (counts.train, counts.validation, counts.test) == (90, 10, 1)
    assert set(found[90:]) == {*keys[:10], "t0"}


def test_too_few_dates_are_refused():
    times = {f"m{row}": row % 2 for row in range(100)}
    with pytest.raises(InputError, match="only 2 different dates"):
        split(times, 0, 0.1, 0.2, times=times)
    assert split(times, 0, 0, 0.2, times=times)[1].test == 50
