"""Render the public API's docstrings as the manual's reference page. `make docs` writes it."""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import bids_app
from bids_app.results import AnalysisResults, Connectomes, Results

INTRODUCTION = """\
# Python API

`make docs` writes this page from the docstrings. Import every name from `bids_app`, except the last
three, which `load_results` returns. The examples run in the directory of [usage.md](usage.md).
"""
SECTION_HEADING = re.compile(r"^(.+)\n-{3,}\n", re.MULTILINE)


def render_reference() -> str:
    """Return the reference page as Markdown."""
    objects = [getattr(bids_app, name) for name in bids_app._PUBLIC_MODULES]
    blocks = [INTRODUCTION.strip()]
    for public_object in [*objects, Results, Connectomes, AnalysisResults]:
        name = public_object.__name__
        blocks += [f"## {name}", *_render_docstring(public_object)]
        for method_name, method in _list_methods(public_object):
            blocks += [f"### {name}.{method_name}", *_render_docstring(method)]
    return "\n\n".join(blocks) + "\n"


def _list_methods(public_object: Any) -> list[tuple[str, Any]]:
    """Return the public methods that this package defines and documents with their parameters."""
    return [
        (name, method)
        for name, method in inspect.getmembers(public_object, inspect.isroutine)
        if not name.startswith("_")
        and str(getattr(method, "__module__", None)).startswith("bids_app")
        and SECTION_HEADING.search(inspect.getdoc(method) or "")
    ]


def _render_docstring(public_object: Any) -> Iterator[str]:
    summary, *sections = SECTION_HEADING.split(inspect.getdoc(public_object) or "")
    yield summary.strip()
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        yield f"**{heading}**"
        if heading == "Examples":
            yield f"```pycon\n{body.strip()}\n```"
        elif heading == "Notes":
            yield body.strip()
        else:
            yield "\n".join(map(_render_entry, re.split(r"\n(?=\S)", body.strip())))


def _render_entry(entry: str) -> str:
    declaration, _, description = entry.partition("\n")
    return f"- `{declaration}`: {' '.join(description.split())}".removesuffix(": ")


if __name__ == "__main__":
    sys.stdout.write(render_reference())
