"""Render the steps of a provenance record as Markdown, with the macros of `boilerplate/`."""

import html
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jinja2

from bids_app.reports.glossary import (
    format_count,
    format_list,
    get_family_label,
    get_model_label,
    get_term_name,
    get_term_names,
)
from bids_app.reports.references import BOILERPLATE_DIRECTORY

NUMBER_PATTERN = re.compile(r"(?<![\w.#-])(\d+(?:,\d{3})*(?:\.\d+)?)(?!\w|\.\d)")
UNDESCRIBED = "A further step ran:"
SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")
# An underscore within a word is not Markdown syntax.
MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]@$~^|{}]|(?<![^\W_])_|_(?![^\W_])")


def describe_steps(steps: Mapping[str, Mapping[str, Any]], **context: Any) -> tuple[str, ...]:
    """Return the sentences of `steps`. Each macro receives its parameters and `context`."""
    context_json = json.dumps(context | {"steps": list(steps)})
    texts = (
        _describe_step(name, json.dumps(values), context_json) for name, values in steps.items()
    )
    return tuple(sentence for text in texts for sentence in SENTENCE_END.split(text) if sentence)


@cache
def load_macros() -> dict[str, Callable[[dict[str, Any]], str]]:
    """Return the macro of each step."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(BOILERPLATE_DIRECTORY)),
        undefined=jinja2.StrictUndefined,
        finalize=escape_markdown,
    )
    environment.filters |= {
        "listed": format_list,
        "counted": format_count,
        "family_name": get_family_label,
        "model_name": get_model_label,
        "term_name": get_term_name,
        "term_names": get_term_names,
    }
    modules = (environment.get_template(name).module for name in environment.list_templates(["j2"]))
    return {
        name: macro for module in modules for name, macro in vars(module).items() if callable(macro)
    }


def merge_descriptions(scan_counts: Mapping[tuple[str, ...], int], unit: str) -> str:
    """Merge descriptions, given as {sentences: scan count}, into a text that holds for all scans.

    >>> merge_descriptions({("Smoothed at 6 mm.",): 2, ("Smoothed at 8 mm.",): 1, (): 1}, "run")
    'Smoothed at 6 or 8 mm (3 of 4 runs; values differ between runs).'
    """
    order: list[tuple[str, ...]] = []
    sentence_counts: dict[tuple[str, ...], Counter[str]] = {}
    for sentences, count in sorted(scan_counts.items(), key=lambda item: (-item[1], item[0])):
        index = 0
        for sentence in dict.fromkeys(sentences):
            pattern = tuple(NUMBER_PATTERN.split(sentence)[::2])
            if pattern not in sentence_counts:
                order.insert(index, pattern)
            sentence_counts.setdefault(pattern, Counter())[sentence] += count
            index = order.index(pattern) + 1
    return " ".join(
        _merge_numbers(sentence_counts[pattern], sum(scan_counts.values()), unit)
        for pattern in order
    )


def escape_markdown(value: object) -> str:
    """Format a value so that Markdown renders it literally."""
    text = f"{value:.10g}" if isinstance(value, float) else re.sub(r"\s+", " ", str(value))
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", html.escape(text, quote=False))


def _merge_numbers(sentences: Counter[str], total: int, unit: str) -> str:
    """Merge sentences that differ only in their numbers, and append their scan count."""
    merged = ""
    for variants in map(set, zip(*map(NUMBER_PATTERN.split, sentences), strict=True)):
        if len(variants) == 1:
            merged += variants.pop()
        else:
            values = sorted(variants, key=lambda digits: float(digits.replace(",", "")))
            merged += (
                format_list(values, "or") if len(values) < 4 else f"{values[0]} to {values[-1]}"
            )
    notes = [f"{sentences.total():,} of {format_count(total, unit)}"] * (sentences.total() < total)
    notes += [f"values differ between {unit}s"] * (len(sentences) > 1)
    return f"{merged.removesuffix('.')} ({'; '.join(notes)})." if notes else merged


@cache
def _describe_step(name: str, parameters: str, context: str) -> str:
    """Render one step. A step without a matching macro, from another version, is only named."""
    values = json.loads(parameters)
    try:
        return " ".join(load_macros()[name](json.loads(context) | values).split())
    except (KeyError, jinja2.UndefinedError):
        settings = ", ".join(f"{key} = {value}" for key, value in values.items())
        return escape_markdown(f"{UNDESCRIBED} {name}{f' ({settings})' if values else ''}.")
