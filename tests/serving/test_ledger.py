import random
import sqlite3
from contextlib import closing

import pytest

from dpzv.errors import InputError
from dpzv.serving.ledger import SERVED_FILE, ServingLedger, read_counts


def test_counts_and_the_cap_agree_with_plain_sets_over_days_and_restarts(tmp_path):
    assert read_counts(tmp_path) is None
    draw, cap, days, sent, declined = random.Random(0), 12, {}, set(), 0
    for step in range(30):
        day = f"2024-01-0{1 + step // 10}"
        keys = [f"m{number}" for number in draw.sample(range(40), 4)]
        versions = [draw.choice([None, b"a", b"b"]) for _ in keys]
        with closing(ServingLedger(tmp_path, cap, lambda day=day: day)) as ledger:
            allowed = ledger.charge(keys, versions)
            counts = read_counts(tmp_path)
        today = days.setdefault(day, set())
        for key, version, may in zip(keys, versions, allowed, strict=True):
            assert may == (key in today or len(today) < cap)
            today.update([key] * may)
            sent.update([(key, version)] * (may and version is not None))
            declined += not may
        assert (counts.ids, counts.versions) == (len(set().union(*days.values())), len(sent))
    assert (counts.ids_held, counts.most_versions) == (len(dict(sent)), 2)
    assert [(day.day, day.ids) for day in counts.days] == [(day, cap) for day in days]
    assert sum(day.declined for day in counts.days) == declined
    assert sum(day.versions for day in counts.days) == len(sent)
    assert (tmp_path / SERVED_FILE).stat().st_mode & 0o077 == 0


def test_two_processes_on_one_folder_share_the_cap(tmp_path):
    with closing(ServingLedger(tmp_path, 1)) as one, closing(ServingLedger(tmp_path, 1)) as other:
        assert one.charge(["ma"], [None]) == [True]
        one.sync()
        assert other.charge(["mb", "ma"], [None, None]) == [False, True]


@pytest.mark.parametrize("content", [b"", b"not a database" * 100], ids=["empty", "other"])
def test_a_damaged_count_is_not_taken_for_zero(tmp_path, content):
    (tmp_path / SERVED_FILE).write_bytes(content)
    for attempt in lambda: ServingLedger(tmp_path, 5), lambda: read_counts(tmp_path):
        with pytest.raises(InputError, match=SERVED_FILE):
            attempt()


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    ServingLedger(tmp_path, None).close()
    with closing(sqlite3.connect(tmp_path / SERVED_FILE)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="Upgrade dpzv"):
        read_counts(tmp_path)
