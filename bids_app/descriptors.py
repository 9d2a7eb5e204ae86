"""Render the options as a manual page and as a Boutiques descriptor, for `make docs`."""

import json
import sys
from dataclasses import Field
from itertools import chain
from pathlib import Path
from typing import Any

from bids_app import __version__
from bids_app.errors import ConnectomapError
from bids_app.options import (
    LEVELS,
    POSITIONALS,
    format_option_help,
    format_preset_help,
    get_argparse_keywords,
    group_options_by_level,
    list_option_flags,
)
from bids_app.settings import get_option_flag

INTRODUCTION = f"""\
# Options

```
connectomap BIDS_DIR OUTPUT_DIR participant [options]
connectomap BIDS_DIR OUTPUT_DIR group [--target COLUMN] [options]
```

Long options work with hyphens and with underscores. Labels work with and without `sub-` and `ses-`.
`make docs` writes this page from the options' declarations in `bids_app/settings.py`.

| Option | Meaning |
|---|---|
| `--preset` | {format_preset_help()} |
| `--config` | A TOML file of options, such as `fd-threshold = 0.3` or `atlas = ["DK82"]`. \
`false` or `[]` turns an option off, and is an error if it cannot be disabled. \
The command line overrides it, and it overrides the preset. |
| `--mem-gb` | `--mem`, in GB. |
| `--version` | Print the version. |
"""
EXIT_CODE_NOTE = (
    "If every participant fails with the same class of error, its exit code is returned."
)
TYPE_NAMES = {Path: "path", str: "text", int: "integer", float: "number"}


def render_markdown() -> str:
    """Return the manual's page of options and exit codes."""
    lines = [INTRODUCTION]
    for title, options in group_options_by_level().items():
        lines += [f"## {title}", "", "| Option | Value | Meaning |", "|---|---|---|"]
        lines += [*map(_format_table_row, options), ""]
    error_classes: list[type[ConnectomapError]] = [ConnectomapError]
    error_classes += ConnectomapError.__subclasses__()
    lines += ["## Exit codes", "", "| Code | Meaning |", "|---|---|", "| 0 | Success. |"]
    lines += [
        f"| {cls.exit_code} | {cls.__doc__} |" for cls in error_classes if "exit_code" in vars(cls)
    ]
    return "\n".join([*lines, "", EXIT_CODE_NOTE])


def render_boutiques() -> str:
    """Return the Boutiques descriptor, as JSON."""
    level_entry = {"type": "String", "value-choices": list(LEVELS)}
    inputs = [
        _describe_input("bids_dir", POSITIONALS["bids_dir"], type="File"),
        _describe_input("output_dir", POSITIONALS["output_dir"], type="String"),
        _describe_input("analysis_level", POSITIONALS["analysis_level"], **level_entry),
        _describe_input("preset", format_preset_help(), type="String", **_describe_flag("preset")),
        _describe_input("config", "TOML file of options.", type="File", **_describe_flag("config")),
        *map(_describe_option, chain(*group_options_by_level().values())),
    ]
    descriptor = {
        "name": "connectomap",
        "description": "A BIDS App from MRI to connectomes, trained models and reports.",
        "tool-version": __version__,
        "schema-version": "0.5",
        "command-line": " ".join(["connectomap", *(entry["value-key"] for entry in inputs)]),
        "inputs": inputs,
        "output-files": [{"id": "results", "name": "Derivatives", "path-template": "[OUTPUT_DIR]"}],
    }
    return json.dumps(descriptor, indent=2)


def _format_table_row(option: Field) -> str:
    keywords = get_argparse_keywords(option)
    flags = ", ".join(f"`{flag}`" for flag in list_option_flags(option))
    value_text = ", ".join(f"`{choice}`" for choice in keywords.get("choices", ()))
    if "type" in keywords:
        value_text = TYPE_NAMES.get(keywords["type"], "size")
    count_text = {"+": " (one or more)", 2: " (two)"}.get(keywords.get("nargs", ""), "")
    return f"| {flags} | {value_text}{count_text} | {format_option_help(option)} |"


def _describe_option(option: Field) -> dict[str, Any]:
    keywords, entry = get_argparse_keywords(option), _describe_flag(option.name)
    boutiques_types = {int: "Number", float: "Number", Path: "File"}
    entry["type"] = boutiques_types.get(keywords.get("type", str), "String")
    if keywords.get("action") == "store_true":
        entry["type"] = "Flag"
    if option.name == "work_dir":  # a File has to exist
        entry["type"] = "String"
    if keywords.get("type") is int:
        entry["integer"] = True
    if "choices" in keywords:
        entry["value-choices"] = list(keywords["choices"])
    if "nargs" in keywords:
        entry["list"] = True
    if keywords.get("nargs") == 2:
        entry |= {"min-list-entries": 2, "max-list-entries": 2}
    return _describe_input(option.name, format_option_help(option), **entry)


def _describe_flag(name: str) -> dict[str, Any]:
    return {"command-line-flag": get_option_flag(name), "optional": True}


def _describe_input(name: str, description: str, **entry: Any) -> dict[str, Any]:
    value_key = f"[{name.upper()}]"
    return {"id": name, "name": name, "description": description, "value-key": value_key} | entry


if __name__ == "__main__":
    print({"markdown": render_markdown, "boutiques": render_boutiques}[sys.argv[1]]())
