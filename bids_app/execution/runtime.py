"""Process initialization for the main process, workers and cluster jobs."""

import atexit
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bids_app.resources import limit_threads, preserve_thread_limits
from bids_app.settings import Settings


def prepare_process(settings: Settings, threads: int) -> None:
    """Set up logging, threads, memory and the libraries' caches."""
    configure_logging(settings.verbose)
    limit_threads(threads)
    os.environ["NIPYPE_NO_ET"] = "1"  # disable nipype's telemetry
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages, for large temporary tensors
    if "NUMBA_CACHE_DIR" not in os.environ and not os.access(Path(__file__).parent, os.W_OK):
        os.environ["NUMBA_CACHE_DIR"] = os.environ["MPLCONFIGDIR"] = str(_get_cache_directory())


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore the caller's environment variables, logging and thread limits on exit."""
    environment = dict(os.environ)
    loggers = map(logging.getLogger, (None, "bids_app", "nipype.workflow"))
    states = [(logger, logger.level, logger.handlers[:]) for logger in loggers]
    try:
        with preserve_thread_limits():
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        for logger, level, handlers in states:
            logger.setLevel(level)
            logger.handlers = handlers


def configure_logging(verbose: bool) -> None:
    """Send the package's messages to standard error."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("bids_app")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.getLogger().addHandler(logging.NullHandler())  # prevents duplicate log lines


def _get_cache_directory() -> Path:
    # numba's cache contains executable code, so other users must not be able to write to it.
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home fails for an unknown user id)
    if os.access(home, os.W_OK):
        return home / ".cache" / "connectomap"
    directory = tempfile.mkdtemp(prefix="connectomap-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)
