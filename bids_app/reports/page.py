"""Render HTML pages and their panels. A figure that raises is replaced by a note."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import jinja2

from bids_app import __version__
from bids_app.io.files import write_text
from bids_app.reports import glossary
from bids_app.reports._drawing.axes import format_number
from bids_app.reports._drawing.svg import Drawing

log = logging.getLogger(__name__)
Source = TypeVar("Source")


@dataclass(frozen=True)
class Figure:
    """A drawing with its caption. `compared_labels` names the images that a slider blends."""

    drawing: Drawing
    caption: str
    compared_labels: tuple[str, str] | None = None


@dataclass(frozen=True)
class Panel:
    """A titled figure, or the name of the exception or missing package that prevented it."""

    title: str
    figure: Figure | None = None
    error: str = ""
    missing_package: str | None = None


def build_panel(
    title: str, plot: Callable[[Source], Figure | None], source: Source
) -> Panel | None:
    """Return the panel of `plot(source)`, or None if the figure does not apply."""
    try:
        figure = plot(source)
    except ModuleNotFoundError as error:
        return Panel(title, missing_package=str(error.name).partition(".")[0])
    except Exception as error:
        log.warning('The figure "%s" could not be drawn: %s', title, error)
        log.debug("Traceback:", exc_info=True)
        return Panel(title, error=type(error).__name__)  # the message may contain a private path
    return Panel(title, figure) if figure else None


def write_page(path: Path, template: str, **context: Any) -> Path:
    """Render a template of `templates/` to a self-contained HTML file, and return `path`."""
    write_text(
        path, _get_environment().get_template(template).render(version=__version__, **context)
    )
    return path


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": format_number, "label": glossary.get_column_label}
    return environment
