"""The command-line parser, generated from the settings classes."""

import argparse
import re
import tomllib
from collections.abc import Sequence
from dataclasses import Field, fields
from itertools import chain
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NoReturn, get_args, get_origin

from bids_app import __version__
from bids_app.errors import MissingInputError, UsageError
from bids_app.settings import GroupSettings, ParticipantSettings, Settings, get_option_flag

LEVELS: dict[str, type[Settings]] = {"participant": ParticipantSettings, "group": GroupSettings}
# Both levels have a --preset, with different choices.
PRESET_OPTIONS = {level: cls.__dataclass_fields__["preset"] for level, cls in LEVELS.items()}
POSITIONALS = {
    "bids_dir": Settings.__dataclass_fields__["bids_dir"].metadata["help"],
    "output_dir": Settings.__dataclass_fields__["output_dir"].metadata["help"],
    "analysis_level": "participant computes connectomes; group trains models on them.",
}
MB_PER_UNIT = {"": 1, "M": 1, "G": 2**10, "T": 2**20}


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `UsageError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See connectomap --help.")


def parse_settings(arguments: Sequence[str]) -> Settings:
    """Parse a command line. It overrides `--config`, which overrides `--preset`.

    Parameters
    ----------
    arguments : sequence of str
        The command-line arguments, without the program name.

    Returns
    -------
    ParticipantSettings or GroupSettings
        The settings of the requested analysis level.
    """
    parser = build_parser()
    values = vars(parser.parse_args(arguments))
    if config := values.pop("config", None):
        positionals = [str(values[name]) for name in POSITIONALS]
        values = vars(parser.parse_args([*positionals, *_read_config_arguments(config)])) | values
    level = values.pop("analysis_level")
    if invalid_names := values.keys() - {field.name for field in fields(LEVELS[level])}:
        parser.error(f"{get_option_flag(min(invalid_names))} is not an option of the {level} level")
    if values.get("preset", "default") not in (choices := get_args(PRESET_OPTIONS[level].type)):
        parser.error(f"--preset of the {level} level is one of {', '.join(choices)}")
    return LEVELS[level](**values)


def build_parser() -> Parser:
    """Return the parser of both levels. Its namespace omits options that were not passed."""
    parser = Parser(
        prog="connectomap",
        usage="%(prog)s BIDS_DIR OUTPUT_DIR {participant,group} [options]",
        description="From MRI in BIDS to connectomes, trained models and reports.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add_argument = parser.add_argument
    add_argument("bids_dir", metavar="BIDS_DIR", type=Path, help=POSITIONALS["bids_dir"])
    add_argument("output_dir", metavar="OUTPUT_DIR", type=Path, help=POSITIONALS["output_dir"])
    add_argument("analysis_level", choices=LEVELS, help=POSITIONALS["analysis_level"])
    add_argument("--version", action="version", version=f"connectomap {__version__}")
    add_argument(
        "--config", type=Path, metavar="FILE", help="TOML file of options, as name = value."
    )
    add_argument("--preset", metavar="NAME", help=format_preset_help())
    add_argument(
        "--mem-gb", "--mem_gb", dest="mem", type=gigabytes, metavar="GB", help="--mem, in GB."
    )
    for title, options in group_options_by_level().items():
        group = parser.add_argument_group(title)
        for option in options:
            flags, keywords = list_option_flags(option), get_argparse_keywords(option)
            group.add_argument(*flags, help=format_option_help(option), **keywords)
            # Long options also work with underscores, which would only clutter the help.
            spellings = {flag[:2] + flag[2:].replace("-", "_") for flag in flags}
            if underscore_flags := sorted(spellings - set(flags)):
                group.add_argument(*underscore_flags, help=argparse.SUPPRESS, **keywords)
    return parser


def group_options_by_level() -> dict[str, list[Field]]:
    """Return the options common to both levels, and those specific to each, by section title."""
    common = Settings.__dataclass_fields__
    sections = {"Both levels": [common[name] for name in common if name not in POSITIONALS]}
    for level, cls in LEVELS.items():
        sections[f"{level.title()} level"] = [
            field for field in fields(cls) if field.name not in ("preset", *common)
        ]
    return sections


def list_option_flags(option: Field) -> list[str]:
    """Return an option's long flag and its aliases."""
    return [get_option_flag(option.name), *option.metadata["aliases"]]


def format_option_help(option: Field) -> str:
    """Return an option's help, followed by its default value if that is informative."""
    text, default = option.metadata["help"], option.default
    if not option.metadata["show_default"] or default is None or default is False or default == ():
        return text
    default_text = " ".join(map(str, default)) if isinstance(default, tuple) else default
    return f"{text} Default: {default_text}."


def format_preset_help() -> str:
    """Return the help of `--preset`."""
    return " ".join(
        f"{level.title()} level ({', '.join(get_args(field.type))}): {field.metadata['help']}"
        for level, field in PRESET_OPTIONS.items()
    )


def get_argparse_keywords(option: Field) -> dict[str, Any]:
    """Return argparse's keywords for an option, as its type implies them."""
    is_optional = isinstance(option.type, UnionType)
    value_type: Any = get_args(option.type)[0] if is_optional else option.type
    keywords: dict[str, Any] = {"dest": option.name}
    if value_type is bool:
        return keywords | {"action": "store_true"}
    if get_origin(value_type) is tuple:
        value_type, last_type = get_args(value_type)
        keywords |= {"nargs": "+", "action": "extend"} if last_type is ... else {"nargs": 2}
    if get_origin(value_type) is Literal:
        keywords["choices"] = get_args(value_type)
    else:
        keywords["type"] = megabytes if option.name == "mem" else value_type
    return keywords | option.metadata["argparse_keywords"]


def megabytes(text: str) -> int:
    """Convert a memory size such as 8000, 8G or 1.5GB to MB."""
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([MGT]?)(?:I?B)?", text.upper())):
        raise ValueError(text)
    return round(float(match[1]) * MB_PER_UNIT[match[2]])


def gigabytes(text: str) -> int:
    """Convert a number of GB to MB. argparse shows the name of a type function in errors."""
    return megabytes(f"{text}G")


def _read_config_arguments(config: Path) -> list[str]:
    try:
        options = tomllib.loads(config.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise MissingInputError(f"Cannot read {config}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"{config} is not valid TOML: {error}. Write name = value.") from error
    arguments = []
    for name, value in options.items():
        flag = get_option_flag(name)
        if value is False or value == []:
            arguments += _get_disabling_arguments(flag, value, config)
        else:
            values = value if isinstance(value, list) else [] if value is True else [value]
            arguments += [flag, *map(str, values)]
    return arguments


def _get_disabling_arguments(flag: str, value: bool | list, config: Path) -> list[str]:
    """Return the arguments that a value of `false` or `[]` in the file `config` stands for."""
    for option in chain(*group_options_by_level().values()):
        if flag not in list_option_flags(option):
            continue
        if off := option.metadata["off"]:
            return [flag, *off.split()]
        if option.default is False or (option.default == () and value == []):
            return []
        raise UsageError(
            f"In {config}, {flag[2:]} is {str(value).lower()}, but {flag} cannot be turned off. "
            "Set a value, or remove the line."
        )
    raise UsageError(f"In {config}, {flag[2:]} is not an option that can be turned off.")
