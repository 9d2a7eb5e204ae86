"""`connectomap-demo DIR`: simulate a small study, and run both levels on it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from bids_app import cli
from bids_app.errors import ConnectomapError, OutputError
from bids_app.execution.runtime import configure_logging
from bids_app.io.files import write_text

PARTICIPANT_COUNT = 20  # with under 4 per fold, even a perfect score could be chance
STREAMLINE_COUNT = "1000000"  # enough for a reproducible SC with so few tracts
TARGET = "group"
OWNERSHIP_MARKER = ".connectomap-demo"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the demo and return its exit code. A rerun reuses completed results."""
    parser = argparse.ArgumentParser(
        prog="connectomap-demo", description="Simulate a small study and run both levels on it."
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="A new or empty directory.")
    directory = parser.parse_args(arguments).directory.absolute()
    bids_directory, output_directory = directory / "bids", directory / "derivatives"
    configure_logging(verbose=False)
    try:
        _prepare_directory(directory)
        _simulate_if_missing(bids_directory)
    except ConnectomapError as error:
        print(f"connectomap-demo: error: {error}", file=sys.stderr)
        return error.exit_code

    for level_arguments in (
        ["participant", "--streamlines", STREAMLINE_COUNT],
        ["group", "--target", TARGET],
    ):
        if exit_code := cli.main([str(bids_directory), str(output_directory), *level_arguments]):
            return exit_code
    _print_report_paths(output_directory)
    return 0


def _prepare_directory(directory: Path) -> None:
    if (directory / OWNERSHIP_MARKER).exists():
        return
    if directory.is_file() or any(directory.glob("*")):
        raise OutputError(
            f"{directory} contains files that are not the demo's. Use a new directory."
        )
    notice = "connectomap-demo created this directory and may overwrite it.\n"
    write_text(directory / OWNERSHIP_MARKER, notice)


def _simulate_if_missing(bids_directory: Path) -> None:
    from bids_app.demo.study import COMPLETION_MARKER, simulate_study

    if not (bids_directory / COMPLETION_MARKER).exists():
        simulate_study(bids_directory, PARTICIPANT_COUNT)


def _print_report_paths(output_directory: Path) -> None:
    from bids_app.demo.people import PLANTED_REGIONS

    print(f"Planted: in patients only, {', '.join(PLANTED_REGIONS)} are coupled.")
    print("Participant reports:", *sorted(output_directory.glob("sub-*.html")), sep="\n  ")
    print("Group report:", output_directory / "group" / TARGET / "report.html", sep="\n  ")
