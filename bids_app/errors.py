"""Exception classes and their exit codes. A message names the file, cause and remedy."""

import errno
import re

# torch, oneDNN, CUDA and the dynamic loader report a failed allocation only in an error's text.
OUT_OF_MEMORY = re.compile(
    "out of memory|not enough memory|can(no|')t allocate memory|bad_alloc|alloc_failed"
    "|could not create a primitive$|failed to map segment",
    re.IGNORECASE | re.MULTILINE,
)


class ConnectomapError(Exception):
    """Part of the run failed, such as some participants; the other outputs are complete."""

    exit_code = 1


class UsageError(ConnectomapError):
    """An option is invalid."""

    exit_code = 2


class ParameterValueError(UsageError, ValueError):
    """A parameter is outside its range or its choices."""


class ParameterTypeError(UsageError, TypeError):
    """A parameter has the wrong type."""


class InvalidDatasetError(ConnectomapError):
    """The dataset violates BIDS in a way that makes it ambiguous."""

    exit_code = 16


class NothingSelectedError(ConnectomapError):
    """The selection matches no data."""

    exit_code = 18


class UnusableDataError(ConnectomapError):
    """The data quality is insufficient for a valid result."""

    exit_code = 65


class ExcludedError(UnusableDataError):
    """A run failed quality control. Not a failure if its participant has another connectome."""


class MissingInputError(ConnectomapError):
    """An input file or directory does not exist."""

    exit_code = 66


class OutputError(ConnectomapError):
    """The outputs cannot be written."""

    exit_code = 73


class WorkerLostError(ConnectomapError):
    """A job's process terminated without reporting a result."""

    @classmethod
    def from_job_name(cls, job: str) -> "WorkerLostError":
        """Return the error for the named job."""
        return cls(
            f"The process of {job} was killed, most often for lack of memory or time. Run again "
            "with higher limits or a smaller --nprocs; completed results are reused."
        )


def to_user_error(error: BaseException) -> ConnectomapError:
    """Convert any exception to a `ConnectomapError` whose message states a remedy."""
    if isinstance(error, ConnectomapError):
        return error
    text = str(error).strip()
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(text):
        if re.search("CUDA|CUBLAS|CUDNN", text):
            return ConnectomapError("Out of GPU memory. Use a smaller --nprocs, or --device cpu.")
        return ConnectomapError("Out of memory. Allocate more, or use a smaller --nprocs.")
    if "Traceback of TorchScript" in text:
        text = text.splitlines()[-1]
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return OutputError(f"Cannot write: {error}. Free disk space, or use another directory.")
    return ConnectomapError(
        f"Unexpected {type(error).__name__}: {text}. Run again with -v for the traceback."
    )
