"""HTML in which all text is escaped, unless it was built here."""

import base64
import html
from collections.abc import Iterable, Sequence
from importlib import resources

from dpzv.text import printable

# Should escaping ever fail, the browser still runs and fetches nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_UNBROKEN = 40  # characters: a longer cell may wrap
KEEP_WITH_SERVER = (
    "This page holds label-dependent metrics, which no ε covers. "
    "It must stay with the server: do not show it to a client."
)
KEEP_WITH_DATA = "This page holds scores that no ε covers. It must stay with the training data."


class Html(str):
    """Markup that is safe as it stands. Any string operation on it gives plain text again."""


def join(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else _escape(part) for part in parts))


def tag(name: str, *children: str, css: str = "", style: str = "") -> Html:
    pairs = ("class", css), ("style", style)
    attributes = "".join(f' {key}="{_escape(value)}"' for key, value in pairs if value)
    return Html(f"<{name}{attributes}>{join(children)}</{name}>")


def document(
    kind: str, title: str, subtitle: str, sections: Iterable[Html], keep: str = KEEP_WITH_SERVER
) -> Html:
    sheet = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    header = tag("header", tag("p", f"dpzv {kind}", css="kind"), tag("h1", title), note(subtitle))
    return Html(
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', title)}<style>{sheet}</style></head>\n"
        f"{tag('body', tag('main', header, tag('p', keep, css='keep'), *sections))}</html>\n"
    )


def section(title: str, *children: str) -> Html:
    """Nothing at all, if it would be empty."""
    return tag("section", tag("h2", title), *children) if any(children) else Html()


def note(text: str) -> Html:
    return tag("p", text, css="note") if text else Html()


def alarm(text: str) -> Html:
    return tag("p", text, css="alarm")


def points(lines: Sequence[str]) -> Html:
    return tag("ul", *(tag("li", line) for line in lines)) if lines else Html()


def cards(entries: Iterable[tuple[str, str, str]]) -> Html:
    """Each entry is a title, a figure and a remark."""
    boxes = (
        tag("div", tag("span", title), tag("strong", figure), tag("small", remark))
        for title, figure, remark in entries
    )
    return tag("div", *boxes, css="cards")


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int | set[int] = 1) -> Html:
    """`left` is how many leading columns hold text, or which columns do."""
    texts = set(range(left)) if isinstance(left, int) else left

    def line(name: str, cells: Sequence[str]) -> Html:
        kinds = (
            "text" * (n in texts) + " long" * (len(c) > _UNBROKEN) for n, c in enumerate(cells)
        )
        return tag("tr", *(tag(name, c, css=k.strip()) for c, k in zip(cells, kinds, strict=True)))

    if not rows:
        return Html()
    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", header)), body), css="scroll")


def panels(figures: Iterable[Html]) -> Html:
    """Side by side where there is room."""
    shown = [figure for figure in figures if figure]
    return tag("div", *shown, css="panels") if shown else Html()


def picture(png: bytes, description: str) -> Html:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return tag("figure", Html(f'<img alt="{_escape(description)}" src="{source}">'))


def bars(title: str, entries: Sequence[tuple[str, float | None, str]]) -> Html:
    """Each entry is a label, a length and its text. As markup, bars reflow on a narrow screen."""
    longest = max((length or 0 for _, length, _ in entries), default=0)
    if longest <= 0:
        return Html()
    rows = []
    for label, length, text in entries:
        drawn = length is not None and length > 0
        bar = tag("i", style=f"width:{(length or 0) / longest:.2%}") if drawn else Html()
        rows += [tag("span", label), tag("div", bar), tag("b", text)]
    return tag("figure", tag("figcaption", title), tag("div", *rows, css="bars"))


def _escape(text: str) -> str:
    return html.escape(printable(text))
