import pytest

from dpzv.data.tables import id_mismatch_hint


@pytest.mark.parametrize(
    ("own", "other", "cause"),
    [
        ("1001.0", "1001", "decimals"),
        ("007", "7", "lost or added leading zeros"),
        ("ab1", "AB1", "differ in letter case"),
        ("007", "7.0", "more than one"),
        ("1.23457E+18", "1234567890123456789", "scientific notation"),
        ("1234567890123450000", "1234567890123456789", "rounded"),
    ],
)
def test_the_hint_names_the_cause_and_a_pair(own, other, cause):
    hint = id_mismatch_hint(["x", own], ["y", "5", other])
    assert cause in hint
    assert f"'{own}' beside '{other}'" in hint
    assert f"'{other}' beside '{own}'" in id_mismatch_hint(["y", "5", other], ["x", own])


def test_unrelated_ids_get_no_hint():
    assert id_mismatch_hint(["1", "10", "9.9E+18"], ["100", "2", "1234567890123456789"]) == ""
    assert id_mismatch_hint([], ["1"]) == ""
