"""The look that all plots share. They are made without pyplot, which keeps global state."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dpzv.text import printable

# Okabe and Ito's colours without the yellow, then Tol's. Markers tell lines apart in grey too.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"),
    *("#56B4E9", "#000000", "#882255", "#999933", "#888888"),
)
MARKERS = "osD^vPX<>h"
GREY = "#566170"
PANEL = (4.6, 3.3)  # inches: legible at the width of a phone

_DOTS_PER_INCH = 170
_LONGEST_LABEL = 48
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's "$" is a dollar sign
    "font.size": 10,
    "figure.constrained_layout.hspace": 0.06,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ee",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.8,
    "lines.markersize": 5,
}


class Plot(NamedTuple):
    png: bytes
    description: str  # for those who cannot see it


@contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """Call `png` inside the block: most text is laid out only then."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure((width, height), _DOTS_PER_INCH, layout="constrained")


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()


def caption(text: str) -> str:
    """A user's text, on one line that leaves room for the plot. Its ends tell most."""
    line, half = printable(text).replace("\n", " "), _LONGEST_LABEL // 2
    return line if len(line) <= _LONGEST_LABEL else f"{line[: half - 1]}…{line[-half:]}"


def legend(figure: Figure, entries: Sequence[tuple[Artist, str]], place: str, columns: int) -> None:
    # matplotlib drops a label that starts with an underscore.
    labels = [" " * text.startswith("_") + caption(text) for _, text in entries]
    handles = [handle for handle, _ in entries]
    options: dict[str, Any] = {"loc": f"outside {place}"}
    figure.legend(handles, labels, ncols=columns, handlelength=2.8, columnspacing=1.2, **options)


def format_scores(axis: Axis, metric: str, ticks: int = 8) -> None:
    axis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 5, 10]))
    if metric == "accuracy":
        axis.set_major_formatter(lambda value, _: f"{100 * value:.6g}%")
