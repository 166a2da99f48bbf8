import errno
import os
import shutil
import threading

import pytest
import torch

from dpzv import storage
from dpzv.errors import InputError, RunError
from dpzv.privacy import lifetime
from dpzv.privacy.lifetime import LifetimeAccount, LifetimeBudget
from dpzv.privacy.releases import LEDGER_FILE, LOG_FILE, Releases

LIMITS = {"bank": 1000, "@head": 10}  # blocks of 5 and of 1


def begin(folder, count):
    Releases.create(folder, "run", LIMITS)
    releases = reopen(folder)
    for index in range(count):
        releases.release("bank", index, lambda index=index: torch.full((3,), float(index)))
    return releases


def reopen(folder):
    return Releases(folder, "run", LIMITS)


def never():
    raise AssertionError("this release must not be computed")


def test_the_charge_is_synced_before_the_value_exists(tmp_path, monkeypatch):
    releases, order = begin(tmp_path, 0), []
    monkeypatch.setattr(os, "fsync", lambda _: order.append((tmp_path / LEDGER_FILE).read_text()))
    releases.release("bank", 0, lambda: order.append("computed") or torch.ones(1))
    assert '"charged": 5' in order[0]
    assert order[1] == "computed"


def test_after_a_crash_reserved_steps_are_logged_or_lost_and_stay_charged(tmp_path):
    begin(tmp_path, 7)
    releases = reopen(tmp_path)
    assert releases.charged == {"bank": 10, "@head": 0}
    assert releases.release("bank", 6, never).tolist() == [6, 6, 6]
    assert [releases.release("bank", index, never) for index in (7, 8, 9)] == [None] * 3
    assert releases.lost("bank") == 3
    assert releases.release("bank", 10, lambda: torch.ones(1)).tolist() == [1]
    assert reopen(tmp_path).recall("bank", 10).tolist() == [1]


def test_a_release_that_failed_halfway_is_not_computed_again(tmp_path):
    releases = begin(tmp_path, 0)
    with pytest.raises(ZeroDivisionError):
        releases.release("bank", 0, lambda: 1 / 0)
    assert releases.release("bank", 0, never) is None


def test_nothing_outside_the_plan_is_released(tmp_path):
    releases = begin(tmp_path, 0)
    with pytest.raises(RunError, match="out of order"):
        releases.release("bank", 1, never)
    releases.skip_to("@head", 10)
    with pytest.raises(RunError, match="outside the privacy plan"):
        releases.release("@head", 10, never)


@pytest.mark.parametrize("name", [LEDGER_FILE, LOG_FILE])
def test_no_cut_or_flipped_byte_lets_a_release_be_made_again(tmp_path, name):
    begin(tmp_path, 7).close()
    whole = {file: (tmp_path / file).read_bytes() for file in (LEDGER_FILE, LOG_FILE)}
    content, opened = whole[name], 0
    cuts = [content[:end] for end in range(len(content))]
    flips = [
        content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :] for at in range(len(content))
    ]
    for damaged in cuts + flips:
        for file, original in (whole | {name: damaged}).items():
            (tmp_path / file).write_bytes(original)
        try:
            releases = reopen(tmp_path)
        except InputError:
            continue
        opened += 1
        assert releases.next_index("bank") >= 10
        for index in range(7):
            value = releases.recall("bank", index)
            assert value is None or value.tolist() == [index] * 3
        releases.close()
    assert opened > 20  # torn ends are survived


def test_a_flipped_bit_before_the_last_record_is_refused_and_the_log_is_kept(tmp_path):
    releases = begin(tmp_path, 7)
    releases.close()
    content, log = (tmp_path / LOG_FILE).read_bytes(), tmp_path / LOG_FILE
    for at in range(releases.size - 36):  # a record of three values has 36 bytes
        for bit in 1, 128:
            damaged = content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :]
            log.write_bytes(damaged)
            with pytest.raises(InputError, match="damaged"):
                reopen(tmp_path)
            assert log.read_bytes() == damaged


@pytest.mark.parametrize("tail", [b"", bytes(4096)])
def test_a_torn_last_record_loses_that_release_alone(tmp_path, tail):
    synced = begin(tmp_path, 7).size
    log = tmp_path / LOG_FILE
    log.write_bytes(log.read_bytes()[:-5] + tail)
    releases = reopen(tmp_path)
    assert [releases.recall("bank", index) is None for index in (5, 6)] == [False, True]
    with pytest.raises(InputError, match="damaged or an older copy"):
        releases.require_size(synced)
    releases.release("bank", 10, lambda: torch.ones(1))
    assert reopen(tmp_path).recall("bank", 10).tolist() == [1]


def test_the_log_of_another_run_is_refused(tmp_path):
    begin(tmp_path, 7)
    (other := tmp_path / "other").mkdir()
    Releases.create(other, "other", LIMITS)
    theirs = Releases(other, "other", LIMITS)
    for index in range(2):
        theirs.release("bank", index, lambda: torch.ones(3))
    shutil.copy(other / LOG_FILE, tmp_path)
    with pytest.raises(InputError, match="another run"):
        reopen(tmp_path)


def test_words_are_logged_exactly(tmp_path):
    words = torch.tensor([0, 2**53 + 1, 2**64 - 1], dtype=torch.uint64)
    releases = begin(tmp_path, 1)
    assert releases.release("bank", 1, lambda: words).tolist() == words.tolist()
    releases.release("bank", 2, lambda: torch.ones(1))
    again = reopen(tmp_path)
    assert again.recall("bank", 1).dtype == torch.uint64
    assert [again.recall("bank", index).tolist() for index in (1, 2)] == [words.tolist(), [1]]


def test_a_torn_reservation_is_charged_on_every_stream_once(tmp_path):
    begin(tmp_path, 5)
    with (tmp_path / LEDGER_FILE).open("ab") as file:
        file.write(b'{"charged": 1')
    assert reopen(tmp_path).charged == reopen(tmp_path).charged == {"bank": 10, "@head": 1}


def test_a_missing_or_foreign_ledger_is_never_taken_for_unspent(tmp_path):
    begin(tmp_path, 1)
    for run, limits in ("other", LIMITS), ("run", LIMITS | {"bank": 2000}):
        with pytest.raises(InputError, match="another run or plan"):
            Releases(tmp_path, run, limits)
    (tmp_path / LEDGER_FILE).unlink()
    with pytest.raises(InputError, match="already spent is unknown"):
        reopen(tmp_path)


def test_a_full_disk_stops_the_release_and_leaves_a_usable_ledger(tmp_path, monkeypatch):
    releases = begin(tmp_path, 5)

    def full(file, content):
        file.write(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "append", full)
        with pytest.raises(RunError, match="No space left"):
            releases.release("bank", 5, never)
    assert reopen(tmp_path).next_index("bank") == 5  # the failed charge is taken back


def test_lifetime_budget_adds_epsilon_and_delta(tmp_path):
    budget = LifetimeBudget(tmp_path / "new" / "ledger", 3.0, 3e-5)
    for run in "ab":
        budget.reserve(run, 1.0, 1e-5)
    with pytest.raises(InputError, match="spent 2 of the lifetime budget"):
        budget.reserve("c", 1.5, 1e-5)
    with pytest.raises(InputError, match="lifetime_delta"):
        budget.reserve("c", 0.5, 2e-5)
    with pytest.raises(InputError, match="not private"):
        budget.check(None, 1e-5)
    with pytest.raises(InputError, match="cannot be changed"):
        LifetimeBudget(budget.path, 30.0, 3e-5).check(1.0, 1e-5)
    budget.reserve("c", 1.0, 1e-5)
    assert (budget.reservation("c")["epsilon"], budget.reservation("d")) == (1.0, None)


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b"1.0", b"0.1")]
)
def test_a_damaged_lifetime_ledger_is_refused(tmp_path, damage):
    budget = LifetimeBudget(tmp_path / "ledger", 3.0, 1e-3)
    budget.reserve("a", 1.0, 1e-5)
    budget.path.write_bytes(damage(budget.path.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        budget.check(1.0, 1e-5)


def test_a_deleted_lifetime_ledger_is_not_a_new_budget(tmp_path):
    budget = LifetimeBudget(tmp_path / "ledger", 3.0, 1e-3)
    budget.reserve("a", 1.0, 1e-5)
    budget.path.unlink()
    with pytest.raises(InputError, match="already spent is unknown"):
        budget.check(1.0, 1e-5)


def test_racing_runs_cannot_overspend_a_lifetime_budget(tmp_path):
    admitted = []

    def run(name):
        try:
            LifetimeBudget(tmp_path / "ledger", 3.0, 1e-3).reserve(name, 1.0, 1e-5)
        except InputError:
            return
        admitted.append(name)

    threads = [threading.Thread(target=run, args=(str(n),)) for n in range(12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(admitted) == 3


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_to_a_lifetime_ledger_is_the_same_budget(tmp_path, link):
    real = LifetimeBudget(tmp_path / "real", 2.0, 1e-3)
    real.reserve("a", 1.0, 1e-5)
    link(tmp_path / "real", tmp_path / "other")
    other = LifetimeBudget(tmp_path / "other", 2.0, 1e-3)
    other.reserve("b", 1.0, 1e-5)
    for budget in real, other:
        with pytest.raises(InputError, match="spent 2 of"):
            budget.reserve("c", 1.0, 1e-5)


def test_a_link_made_before_the_ledger_leads_to_it(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    LifetimeBudget(tmp_path / "link", 1.0, 1e-3).reserve("a", 1.0, 1e-5)
    with pytest.raises(InputError, match="spent 1 of"):
        LifetimeBudget(tmp_path / "real", 1.0, 1e-3).check(1.0, 1e-5)


def accounted(folder, ledger, create=False):
    folder.mkdir(exist_ok=True)
    account = LifetimeAccount(LifetimeBudget(ledger, 1.0, 1e-3), "run", 1.0, 1e-5)
    if create:
        Releases.create(folder, "run", LIMITS)
    return Releases(folder, "run", LIMITS, account)


def advance(releases, stream="bank"):
    releases.release(stream, releases.next_index(stream), lambda: torch.ones(1))
    releases.close()


def test_a_run_is_reserved_at_its_first_release_and_no_sooner(tmp_path):
    accounted(tmp_path / "run", tmp_path / "life", create=True).close()
    assert not (tmp_path / "life").exists()
    advance(accounted(tmp_path / "run", tmp_path / "life"))
    advance(accounted(tmp_path / "run", tmp_path / "life"))
    assert len((tmp_path / "life").read_text().splitlines()) == 1 + 1
    with pytest.raises(InputError, match="does not list this run"):
        accounted(tmp_path / "run", tmp_path / "another")


@pytest.mark.parametrize("steps_before_copy", [0, 1])
@pytest.mark.parametrize("name", ["same", "hard link", "moved"])
def test_of_a_run_and_its_copy_only_one_goes_on(tmp_path, steps_before_copy, name):
    run, copy, ledger = tmp_path / "run", tmp_path / "copy", tmp_path / "life"
    accounted(run, ledger, create=True).close()
    for _ in range(steps_before_copy):
        advance(accounted(run, ledger))
    shutil.copytree(run, copy)
    advance(accounted(copy, ledger), "@head")
    if name != "same":
        (os.link if name == "hard link" else os.rename)(ledger, ledger := tmp_path / "other")
    with pytest.raises(InputError, match="older copy of a run that has gone further"):
        accounted(run, ledger)
    advance(accounted(copy, ledger))


def test_a_run_and_its_copy_cannot_run_side_by_side(tmp_path, monkeypatch):
    run, copy, ledger = tmp_path / "run", tmp_path / "copy", tmp_path / "life"
    first = accounted(run, ledger, create=True)
    shutil.copytree(run, copy)
    second = accounted(copy, ledger)
    first.release("bank", 0, lambda: torch.ones(1))
    lock = lifetime._open_locked
    monkeypatch.setattr(lifetime, "_open_locked", lambda path, _: lock(path, 0))
    with pytest.raises(InputError, match="a copy of this run is running"):
        second.release("bank", 0, never)
    first.close()
    with pytest.raises(InputError, match="older copy"):
        second.release("bank", 0, never)
