"""Filling in the templates. Every value is escaped, so users' text stays text."""

import base64
from functools import cache

import jinja2
from markupsafe import Markup

from dpzv.report import wording
from dpzv.text import printable, size


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dpzv.report"),
        autoescape=True,
        finalize=_without_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["words"] = wording
    environment.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "counted": wording.counted,
        "number": lambda value, spec=",": format(value, spec),
        "score": wording.score,
        "size": size,
    }
    return environment


def _without_controls(value: object) -> object:
    """HTML's escaping leaves control characters, which can hide or reorder text."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
