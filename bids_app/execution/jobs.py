"""A job, as the local and the cluster executors run it."""

from collections.abc import Callable, Iterator

from bids_app.errors import to_user_error

Job = tuple[Callable[..., object], tuple]
JobResults = Iterator[tuple[str, BaseException | None]]


def run_job(job: Job) -> Exception | None:
    """Run a job in this process, and return the exception that it raised, if any."""
    function, arguments = job
    try:
        function(*arguments)
    except Exception as error:
        return error
    return None


def raise_first_error(errors: dict[str, BaseException | None]) -> None:
    """Raise the error of the first job that failed, with the job's name."""
    for name, error in errors.items():
        if error:
            raise type(to_user_error(error))(f"{name} failed. {to_user_error(error)}") from error
