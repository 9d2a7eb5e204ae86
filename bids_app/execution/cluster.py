"""Run jobs through a nipype plugin, such as SLURM or SGE."""

import getpass
import logging
import os
import pickle
import shlex
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from nipype import Function, Node, Workflow

from bids_app.errors import ConnectomapError, UsageError, WorkerLostError
from bids_app.execution.jobs import Job, JobResults, run_job
from bids_app.execution.plugins import Plugin
from bids_app.execution.runtime import prepare_process
from bids_app.resources import get_single_process_threads
from bids_app.settings import Settings


def run_with_plugin(jobs: dict[str, Job], settings: Settings, plugin: Plugin) -> JobResults:
    """Submit each job as a node of one workflow; yield (name, error) as each completes."""
    if shlex.quote(str(settings.work_directory)) != str(settings.work_directory):
        raise UsageError(
            f"nipype cannot submit jobs from {settings.work_directory}. Set --work-dir to a path "
            "without spaces, accents or quotation marks."
        )
    os.environ.setdefault("LOGNAME", getpass.getuser())  # nipype names jobs after it
    log_level = logging.INFO if settings.verbose else logging.CRITICAL
    logging.getLogger("nipype.workflow").setLevel(log_level)
    settings.work_directory.mkdir(parents=True, exist_ok=True)
    # nipype passes jobs as pickles, so each call uses a new directory with mode 0700.
    job_directory = Path(tempfile.mkdtemp(prefix="jobs-", dir=settings.work_directory))
    workflow = Workflow("connectomap", base_dir=str(job_directory))
    workflow.config["execution"] = {"crashdump_dir": str(job_directory), "crashfile_format": "txt"}
    pending_jobs = {f"job{index}": name for index, name in enumerate(jobs)}
    for node_name, name in pending_jobs.items():
        (job_directory / f"{node_name}.job").write_bytes(pickle.dumps((settings, jobs[name])))
        node = Node(Function(function=_run_node), node_name)
        node.inputs.path = str(job_directory / f"{node_name}.job")
        workflow.add_nodes([node])

    completed_nodes: SimpleQueue[str | None] = SimpleQueue()

    def record_completion(node: Node, status: str) -> None:
        if status != "start":
            completed_nodes.put(node.name)

    arguments = plugin.arguments | {"status_callback": record_completion}
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(workflow.run, plugin.name, arguments)
        future.add_done_callback(lambda _: completed_nodes.put(None))
        for node_name in iter(completed_nodes.get, None):
            if name := pending_jobs.pop(node_name, ""):
                yield name, _read_job_error(job_directory / f"{node_name}.result", name)
    if pending_jobs:
        raise ConnectomapError(
            f"The {plugin.name} plugin could not run {', '.join(pending_jobs.values())}: "
            f"{future.exception()}. Check {settings.use_plugin} and the logs in {job_directory}."
        )
    if not future.exception():  # otherwise keep the scheduler's logs for diagnosis
        shutil.rmtree(job_directory, ignore_errors=True)


def run_stored_job(path: Path) -> None:
    """Run a pickled job within the compute node's allocation, and store its exception or None."""
    settings, job = pickle.loads(path.read_bytes())
    prepare_process(settings, get_single_process_threads(settings))
    path.with_suffix(".result").write_bytes(pickle.dumps(run_job(job)))


def _run_node(path: str) -> None:
    # nipype executes this function's source in an empty namespace, so it needs local imports.
    from pathlib import Path

    from bids_app.execution.cluster import run_stored_job

    run_stored_job(Path(path))


def _read_job_error(path: Path, job: str) -> BaseException | None:
    return pickle.loads(path.read_bytes()) if path.exists() else WorkerLostError.from_job_name(job)
