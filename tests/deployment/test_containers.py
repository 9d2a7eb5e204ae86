import os

import pytest

from tests.commands import assert_same_results, run_command
from tests.conftest import ROOT

pytestmark = pytest.mark.containers

ENGINE, IMAGE = os.environ.get("ENGINE", "docker"), os.environ.get("IMAGE", "connectomap")
USER = "12345:12345"  # in no password file, and with no home
ENTRY_POINT = "/opt/connectomap/bin/connectomap"
# The image must use the same OpenBLAS kernels as the host, for identical rounding.
OPENBLAS_OPTIONS = [
    f"--env={name}={value}" for name, value in os.environ.items() if name.startswith("OPENBLAS_")
]


@pytest.fixture(scope="module")
def run_in_image():
    """Return a function that runs a program in the image, offline and as an unknown user."""

    def run_in_docker(mounts, *arguments):
        options = ["--rm", "--network=none", "--read-only", f"--user={USER}", "--entrypoint="]
        return run_command("docker", "run", *options, *OPENBLAS_OPTIONS, *mounts, IMAGE, *arguments)

    def run_in_buildah(mounts, *arguments):
        options = ["--isolation=chroot", f"--user={USER}", *OPENBLAS_OPTIONS, *mounts]
        return run_command(
            "unshare", "--net", "buildah", "run", *options, container, "--", *arguments
        )

    if ENGINE == "docker":
        yield run_in_docker
    else:
        container = run_command("buildah", "from", "--pull-never", IMAGE).stdout.strip()
        yield run_in_buildah
        run_command("buildah", "rm", container)


def test_image_size_is_under_limit(run_in_image):
    sizes = run_in_image([], "du", "--summarize", "--total", "--bytes", "/opt", "/usr").stdout
    assert int(sizes.split()[-2]) < 2.4e9  # the rest of Debian is under 0.1 GB


def test_docker_image_matches_local_run(
    run_in_image, study, reference_outputs, group_options, tmp_path
):
    study.chmod(0o755)
    tmp_path.chmod(0o777)
    mounts = [f"--volume={study}:/data:ro", f"--volume={tmp_path}:/out"]
    run_in_image(mounts, ENTRY_POINT, "/data", "/out", "participant", "--nprocs", 2)
    run_in_image(mounts, ENTRY_POINT, "/data", "/out", "group", *group_options)
    assert_same_results(tmp_path, reference_outputs)


def test_singularity_image_matches_local_run(study, reference_outputs, group_options, tmp_path):
    offline = ["unshare", "--net"] if os.geteuid() == 0 else []
    options = [
        "--no-privs",
        "--cleanenv",
        "--containall",
        *OPENBLAS_OPTIONS,
        f"--bind={study}:/data:ro,{tmp_path}:/out",
    ]
    command = [
        *offline,
        "apptainer",
        "run",
        *options,
        ROOT / "build/connectomap.sif",
        "/data",
        "/out",
    ]
    run_command(*command, "participant", "--nprocs", 2)
    run_command(*command, "group", *group_options)
    assert_same_results(tmp_path, reference_outputs)
