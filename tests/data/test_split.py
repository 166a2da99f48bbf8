from dpzv.data.dataset import make_keys
from dpzv.data.split import split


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
