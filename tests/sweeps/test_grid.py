import math
import re

import pytest

from dpzv.errors import InputError
from dpzv.sweeps.grid import expand


@pytest.fixture
def grid_of(federation):
    def build(text, settings=None):
        spec = federation.with_name("spec.toml")
        spec.write_text(f'config = "run.toml"\n{text}')
        return expand(spec, settings or {})

    return build


def test_a_grid_is_the_product_of_nested_and_quoted_keys_and_seeds(grid_of):
    grid = grid_of('seeds = [3, 4]\n[grid]\n"privacy.epsilon" = [1, inf]\ntrain.epochs = [1, 3]')
    found = [(r.config.privacy.epsilon, r.config.train.epochs, r.config.seed) for r in grid.trials]
    assert found == [(e, n, s) for e in (1, math.inf) for n in (1, 3) for s in (3, 4)]
    assert len({run.name for run in grid.trials}) == 8
    assert len({run.cell for run in grid.trials}) == 4
    assert grid.per == ["privacy.epsilon"]


def test_grids_unite_without_repeats_however_a_cell_is_spelt(grid_of):
    grid = grid_of(
        "seeds = [0]\n[[grid]]\nprivacy.epsilon = [1, 8]\n"
        "[[grid]]\nprivacy.epsilon = [1.0]\ntrain.directions = [8]\nseed = [0, 1]\n"
        '[[grid]]\nmethod = ["dpzv"]'
    )
    assert [(r.config.privacy.epsilon, r.seed) for r in grid.trials] == [(1, 0), (8, 0), (1, 1)]


def test_names_survive_a_grown_grid(grid_of):
    small = grid_of("[grid]\nprivacy.epsilon = [1, 2]")
    large = grid_of("[grid]\ntrain.smoothing = [0.1, 0.001]\nprivacy.epsilon = [4, 2, 1]")
    configs = {run.name: run.config for run in large.trials}
    assert all(configs[run.name] == run.config for run in small.trials)


def test_any_text_gives_a_safe_name_of_its_own(grid_of):
    labels = ["../../up", "a/b", "a b", "A B", "$x$ <é>", "x" * 400, "x" * 401]
    names = [run.name for run in grid_of(f"[grid]\nserver.label = {labels}").trials]
    assert len(set(names)) == len(labels)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9._-]{,150}", name) for name in names)


def test_later_layers_win(grid_of):
    grid = grid_of(
        "[set]\ntrain.epochs = 5\nhead.steps = 7\n[grid]\nhead.steps = [9]\ntrain.rate = [1, 2]",
        {"train.rate": 3, "seed": 6},
    )
    (config,) = (run.config for run in grid.trials)
    assert (config.train.epochs, config.head.steps, config.train.rate, config.seed) == (5, 9, 3, 6)


def test_listed_tables_vary_keys_together(grid_of):
    grid = grid_of("[grid]\ntrain = [{epochs = 1, directions = 2}, {epochs = 3, directions = 4}]")
    assert [list(run.settings.values()) for run in grid.trials] == [[1, 2], [3, 4]]


def test_paths_are_relative_to_the_spec_and_a_missing_file_fails_one_cell(grid_of, federation):
    good, bad = grid_of('[grid]\nclients.bank.data = ["telecom.csv", "gone.csv"]').trials
    assert good.config.clients["bank"].data == str(federation.with_name("telecom.csv"))
    assert "gone.csv does not exist" in bad.problem


def test_a_bad_value_is_its_own_cells_problem(grid_of):
    runs = grid_of("[grid]\ntrain.directions = [4.0, 4, nan, 2001-01-01]").trials
    assert [run.problem is None for run in runs] == [False, True, False, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = [1]", "Did you mean 'seeds'"),
        ("seeds = []", "seeds"),
        ("grid = 3", r"must be a \[grid\] table"),
        ("[[grid]]\n[[grid]]\nprivacy.epsilom = [1]", "Did you mean 'privacy.epsilon'"),
        ("[set]\ntrain.epoch = 1", "Did you mean 'train.epochs'"),
        ("[set]\ntrain.epochs = -1", "no cell can run. train.epochs"),
        ("[grid]\nprivacy.epsilon = 1", "needs a list"),
        ("[grid]\nprivacy.epsilon = []", "needs a list"),
        ('[grid]\nprivacy.epsilon = [1]\n"privacy.epsilon" = [2]', "given twice"),
        ('winners.per = ["epsilon"]\n[grid]\nprivacy.epsilon = [1]', "mean 'privacy.epsilon'"),
        ("[grid]\nsealed.bits = [3, 5]", 'none of its cells has method "sealed"'),
        ('winners.head = "best"', "'private' or 'refit'"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(grid_of, text, message):
    with pytest.raises(InputError, match=message):
        grid_of(text)


def test_an_open_method_runs_once_beside_the_sealed_cells(grid_of):
    channels = 'sealed.labels = ["encrypted", "randomised"]'
    grid = grid_of(f'[grid]\nmethod = ["sealed", "frozen"]\n{channels}\nsealed.bits = [3, 5]')
    assert [list(trial.settings.values()) for trial in grid.trials] == [
        *(["sealed", labels, bits] for labels in ("encrypted", "randomised") for bits in (3, 5)),
        ["frozen", None, None],
    ]
    assert grid.trials[-1].stated == ["method"]
    assert grid.per == ["method", "sealed.labels"]
