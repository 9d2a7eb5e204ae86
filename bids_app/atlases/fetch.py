"""`connectomap-fetch ATLAS ...`: download TemplateFlow atlases and templates for offline use."""

import argparse
import sys
from collections.abc import Sequence

from bids_app.atlases.parcellations import read_parcellation
from bids_app.atlases.sources import find_atlas
from bids_app.atlases.templates import find_template_files, load_template
from bids_app.errors import to_user_error


def main(arguments: Sequence[str] | None = None) -> int:
    """Download and validate the named files, print their paths, and return the exit code."""
    parser = argparse.ArgumentParser(
        prog="connectomap-fetch",
        description="Download atlases and templates into TEMPLATEFLOW_HOME, for offline use.",
    )
    parser.add_argument("atlases", metavar="ATLAS", nargs="*", help="As for --atlas: Schaefer200.")
    parser.add_argument(
        "--template",
        nargs="+",
        action="extend",
        default=[],
        help="As for --template or --atlas-space: MNIPediatricAsym+2.",
    )
    options = parser.parse_args(arguments)
    if not options.atlases and not options.template:
        parser.error("specify at least one ATLAS or --template")
    try:
        for spec in options.atlases:
            source = find_atlas(spec)
            region_count = len(read_parcellation(source)[1])
            print(f"{source.name} ({region_count} regions): {source.files[0]}")
        for template in options.template:
            load_template(template)
            print(f"{template}: {find_template_files(template)[0]}")
    except Exception as error:
        print(f"connectomap-fetch: error: {to_user_error(error)}", file=sys.stderr)
        return to_user_error(error).exit_code
    return 0
