"""The released commands, flags, config keys and Python names are all still there."""

import pytest
from release import surface
from release.baseline import recorded

import dpzv

RELEASED = recorded("surface")


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_takes_its_released_flags_and_requires_no_more(name):
    found, released = surface.flags(name), RELEASED["commands"][name]
    assert released.keys() <= found.keys()
    assert all(released.get(flag) for flag, required in found.items() if required)


@pytest.mark.parametrize("kind", RELEASED["keys"])
def test_every_released_key_takes_its_released_values(kind):
    keys = RELEASED["keys"][kind]
    for turn in range(max(map(len, keys.values()))):
        settings = {key: values[turn] for key, values in keys.items() if turn < len(values)}
        assert surface.refusals(kind, settings) == []


def test_the_probe_would_notice_a_lost_key_or_choice():
    assert len(surface.refusals("vertical", {"train.lost": 1, "train.codec": "lost"})) == 2


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_function_takes_its_released_arguments(name):
    found, released = surface.signature(getattr(dpzv, name)), RELEASED["functions"][name]
    positional = [entry for entry in released if entry[1] == "POSITIONAL_OR_KEYWORD"]
    assert name in dpzv.__all__
    assert found[: len(positional)] == positional
    assert all(entry in found for entry in released)
    assert all(entry in released for entry in found if entry[2] == "required")


def test_the_errors_keep_their_names_and_exit_codes():
    assert issubclass(dpzv.InputError, dpzv.DpzvError)
    assert issubclass(dpzv.RunError, dpzv.DpzvError)
    assert (dpzv.InputError.exit_code, dpzv.RunError.exit_code) == (2, 1)
