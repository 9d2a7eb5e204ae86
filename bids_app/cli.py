"""Entry points: the `connectomap` command, and `run` for Python."""

import atexit
import gc
import os
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bids_app.errors import to_user_error
from bids_app.options import parse_settings
from bids_app.settings import GroupSettings, ParticipantSettings, Settings

if TYPE_CHECKING:
    from bids_app.results import Results

INTERRUPTED_EXIT_CODE = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code."""
    atexit.register(gc.freeze)  # skips the final garbage collection, which is slow with torch
    # Set before numpy is imported. Idle OpenBLAS threads would spin, and slow down torch's.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "10")
    verbose = False
    try:
        settings = parse_settings(sys.argv[1:] if arguments is None else arguments)
        verbose = settings.verbose
        _execute(settings)
    except KeyboardInterrupt:
        print("connectomap: interrupted. Rerun the command to resume.", file=sys.stderr)
        return INTERRUPTED_EXIT_CODE
    except Exception as error:
        if verbose:
            traceback.print_exc()
        print(f"connectomap: error: {to_user_error(error)}", file=sys.stderr)
        return to_user_error(error).exit_code
    return 0


def run(settings: Settings) -> "Results":
    """Run the participant or the group level.

    The caller's logging, environment variables and thread limits are restored afterwards.

    Parameters
    ----------
    settings : ParticipantSettings or GroupSettings
        The options. Their class selects the level.

    Returns
    -------
    Results
        The contents of `settings.output_dir`, as `load_results` returns them.

    Raises
    ------
    ConnectomapError
        If any part of the run fails.

    Examples
    --------
    >>> from bids_app import GroupSettings, run
    >>> settings = GroupSettings(
    ...     bids_dir="xcp_d", output_dir="ridge", target="diagnosis", models="tangent-ridge"
    ... )
    >>> list(run(settings).analyses)
    ['diagnosis']
    """
    if not isinstance(settings, ParticipantSettings | GroupSettings):
        raise TypeError(f"settings must be ParticipantSettings or GroupSettings, got {settings!r}.")
    _execute(settings)
    from bids_app.results import Results  # after the thread limits, which precede numpy's import

    return Results(settings.output_dir)


def _execute(settings: Settings) -> None:
    from bids_app.execution.plugins import resolve_local_plugin
    from bids_app.execution.runtime import prepare_process, preserve_process_state
    from bids_app.resources import get_single_process_threads

    settings = resolve_local_plugin(settings)
    with preserve_process_state():
        prepare_process(settings, get_single_process_threads(settings))
        _run_level(settings)


def _run_level(settings: Settings) -> None:
    from bids_app.io.description import check_directories, prepare_output_directory

    check_directories(settings, reads_own_output=isinstance(settings, GroupSettings))
    if isinstance(settings, ParticipantSettings):
        from bids_app.workflows.participant.level import run_participants

        run_participants(settings)
    elif isinstance(settings, GroupSettings):
        from bids_app.workflows.group.level import run_group

        if not settings.dry_run:
            prepare_output_directory(settings)
        run_group(settings)
