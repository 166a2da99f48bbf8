"""Vertical training as scikit-learn estimators, with every party in this process."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from dpzv import api
from dpzv.api import arguments
from dpzv.config import SERVER
from dpzv.config.loading import flatten, overridden
from dpzv.config.methods import SEALED
from dpzv.errors import InputError

Parties = Mapping[str, Iterable[Hashable] | slice]

_CLASSES, _CLASS_WEIGHTS = "server.classes", "server.class_weights"


class _InvalidValueError(InputError, ValueError):
    """Bad input, as both dpzv's callers and scikit-learn's expect it."""


@contextmanager
def _as_value_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _InvalidValueError(str(error)) from None


class _RunFolder:
    """A temporary folder that goes with this object. A copy of it gets a folder of its own."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="dpzv-"))
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())

    def __getstate__(self) -> dict[str, bytes]:
        files = (path for path in self.path.rglob("*") if path.is_file())
        return {path.relative_to(self.path).as_posix(): path.read_bytes() for path in files}

    def __setstate__(self, files: Mapping[str, bytes]) -> None:
        _RunFolder.__init__(self)
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked process has the object too, but not the folder
        shutil.rmtree(path, ignore_errors=True)


class _VerticalEstimator(BaseEstimator):  # type: ignore[misc]
    parties: Parties
    epsilon: float
    settings: Mapping[str, Any] | None
    head: Literal["refit", "private"]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = True  # the noise is secret
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")

    @property
    def run_(self) -> Path:
        """The run's directory, which is removed with this estimator or at its next fit."""
        check_is_fitted(self)
        return self._folder.path

    def _begin(self, X: Any, y: Any) -> tuple[pd.DataFrame, NDArray[Any], dict[str, Any]]:
        """Forget any earlier fit. Returns the rows, the labels and the flat settings."""
        for name in "result_", "_folder":
            self.__dict__.pop(name, None)
        if self.head not in ("refit", "private"):
            raise InputError(f'head must be "refit" or "private", not {self.head!r}')
        if y is None:
            raise InputError("this estimator requires y to be passed, but the target y is None")
        frame, labels = self._frame(X, reset=True), column_or_1d(y, warn=True)
        if len(labels) != len(frame):
            raise InputError(f"X has {len(frame):,} rows, but y has {len(labels):,}")
        self._places = _places(self.parties, frame.columns)
        self._names = list(map(arguments.column_name, frame.columns))
        return frame, labels, arguments.settings(self.settings)

    def _train(self, frame: pd.DataFrame, labels: Any, settings: dict[str, Any]) -> Self:
        # The caller holds rows out, so none are set aside for a test.
        usual: dict[str, Any] = {"data": {"test_fraction": 0.0}}
        if settings.get("method", SEALED) == SEALED:
            usual |= {"method": SEALED, "sealed": {"labels": "randomised"}}
        label = "label"
        while label in map(str.lower, self._names):
            label += "_"
        tables, folder = self._tables(frame), _RunFolder()
        try:
            self.result_ = api.train(
                tables.pop(SERVER).assign(**{label: labels}),
                tables,
                label=label,
                out=folder.path,
                id=None,
                epsilon=self.epsilon,
                settings=overridden(usual, settings),
            )
        except BaseException:
            folder.remove()
            raise
        self._folder = folder
        return self

    def _scores(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        with _as_value_errors():
            tables = self._tables(self._frame(X, reset=False))
            return api.predict(self.run_, tables, head=self.head)

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if not isinstance(X, pd.DataFrame):  # whose columns keep their own types
            X = check_array(X, dtype=None, ensure_all_finite=False)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return pd.DataFrame(X).reset_index(drop=True)

    def _tables(self, frame: pd.DataFrame) -> dict[str, pd.DataFrame]:
        named = frame.set_axis(self._names, axis=1)
        return {party: named.iloc[:, places] for party, places in self._places.items()}


class VerticalClassifier(ClassifierMixin, _VerticalEstimator):  # type: ignore[misc]
    """A classifier whose columns are shared out among parties, and whose labels are private.

    `parties` maps each client's name to its columns, by name or position. The other columns are
    the server's. Training is sealed, with randomised labels, unless `settings` say otherwise.
    Each fit spends its own `epsilon`. The scores of the "refit" `head` must not reach a client.
    """

    def __init__(
        self,
        parties: Parties,
        epsilon: float = 1.0,
        settings: Mapping[str, Any] | None = None,
        *,
        head: Literal["refit", "private"] = "refit",
    ) -> None:
        self.parties = parties
        self.epsilon = epsilon
        self.settings = settings
        self.head = head

    def fit(self, X: Any, y: Any) -> Self:
        with _as_value_errors():
            frame, labels, settings = self._begin(X, y)
            if pd.isna(labels).any():
                raise InputError("y has missing labels, such as NaN. Leave those rows out.")
            check_classification_targets(labels)
            tree = overridden({SERVER: {}}, settings)
            self.classes_ = _classes(labels, flatten(tree).get(_CLASSES))
            # A table's reader takes "None" for no label, and "A" and "a" for one class.
            self._codes = [f"class {number:04}" for number in range(len(self.classes_))]
            section = tree[SERVER]
            if section.get("classes"):
                section["classes"] = self._codes
            if weights := section.get("class_weights"):
                section["class_weights"] = {
                    self._codes[_class_number(self.classes_, name)]: weight
                    for name, weight in weights.items()
                }
            codes = np.array(self._codes)[np.searchsorted(self.classes_, labels)]
            return self._train(frame, codes, tree)

    def predict(self, X: Any) -> NDArray[Any]:
        predictions = self._scores(X)["prediction"]
        classes: NDArray[Any] = self.classes_[pd.Index(self._codes).get_indexer(predictions)]
        return classes

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """[rows, classes], in the order of `classes_`."""
        scores = self._scores(X)
        return np.array(scores[[f"probability_{code}" for code in self._codes]], np.float64)


class VerticalRegressor(RegressorMixin, _VerticalEstimator):  # type: ignore[misc]
    """Like `VerticalClassifier`, for labels that are numbers. Each fit spends its own `epsilon`.

    `label_range` is (low, high) from public knowledge, not from y. Labels are clamped to it.
    """

    def __init__(
        self,
        parties: Parties,
        label_range: Sequence[float] | None = None,
        epsilon: float = 1.0,
        settings: Mapping[str, Any] | None = None,
        *,
        head: Literal["refit", "private"] = "refit",
    ) -> None:
        self.parties = parties
        self.label_range = label_range
        self.epsilon = epsilon
        self.settings = settings
        self.head = head

    def fit(self, X: Any, y: Any) -> Self:
        with _as_value_errors():
            frame, labels, settings = self._begin(X, y)
            if self.label_range is None:
                raise InputError(
                    "label_range is required, as in label_range=(0, 100). Take it from what is "
                    "publicly known: a range taken from y would give labels away."
                )
            values = check_array(labels, dtype=np.float64, ensure_2d=False, input_name="y")
            return self._train(frame, values, {"server.label_range": self.label_range} | settings)

    def predict(self, X: Any) -> NDArray[np.float64]:
        return np.array(self._scores(X)["prediction"], np.float64)


def _places(parties: Any, columns: pd.Index) -> dict[str, list[int]]:
    """The positions of each party's columns."""
    if not isinstance(parties, Mapping) or not parties or SERVER in parties:
        raise InputError(
            'parties must map each client\'s name to its columns, as in parties={"bank": ["age", '
            '"income"]}. The columns that it leaves out are the server\'s.'
        )
    owners: dict[int, str] = {}
    places: dict[str, list[int]] = {}
    for party, chosen in arguments.by_party(parties, "parties").items():
        if isinstance(chosen, slice):
            places[party] = list(range(len(columns)))[chosen]
        else:
            several = isinstance(chosen, Iterable) and not isinstance(chosen, str)
            names = chosen if several else [chosen]
            places[party] = sorted({_place(party, name, columns) for name in names})
        if not places[party]:
            raise InputError(f"parties[{party!r}] has no columns")
        for place in places[party]:
            if (other := owners.setdefault(place, party)) != party:
                raise InputError(
                    f"parties {other!r} and {party!r} both have the column {columns[place]!r}"
                )
    return places | {SERVER: [place for place in range(len(columns)) if place not in owners]}


def _place(party: str, name: Any, columns: pd.Index) -> int:
    """A number is a position, unless it is a column's name."""
    if not isinstance(name, bool | np.bool_):
        if name in (names := list(columns)):
            return names.index(name)
        if isinstance(name, Integral) and -len(columns) <= int(name) < len(columns):
            return int(name) % len(columns)
    unnamed = isinstance(name, str) and isinstance(columns, pd.RangeIndex)
    hint = ' It has no names: give positions, or in a Pipeline use set_output(transform="pandas").'
    raise InputError(
        f"parties[{party!r}] has the column {name!r}, which is not among the {len(columns)} "
        f"feature(s) of X.{hint * unnamed}"
    )


def _classes(labels: NDArray[Any], stated: Sequence[str] | None) -> NDArray[Any]:
    """In y's own type. `stated` is the text of any public list of classes."""
    found = np.unique(labels)
    if stated:
        spelt = {str(value): value for value in found}
        try:
            values = [spelt[name] if name in spelt else _like(name, found) for name in stated]
        except ValueError:
            raise InputError(f"{_CLASSES} must hold values of the same type as y") from None
        listed = np.unique(np.array(values, None if found.dtype.kind == "U" else found.dtype))
        for value in np.setdiff1d(found, listed).tolist():
            raise InputError(f"y has the class {value!r}, which {_CLASSES} lacks")
        found = listed
    if len(found) < 2:
        raise InputError("y has only one class. Training needs rows of at least two.")
    return found


def _like(text: str, values: NDArray[Any]) -> Any:
    """`text` in the type of `values`."""
    if values.dtype.kind == "b":
        return bool(["False", "True", "0", "1"].index(text) % 2)
    return text if values.dtype.kind in "UO" else values.dtype.type(text)


def _class_number(classes: NDArray[Any], name: str) -> int:
    try:
        return list(classes.tolist()).index(_like(name, classes))
    except ValueError:
        raise InputError(f"{_CLASS_WEIGHTS}: {name!r} is not one of the classes") from None
