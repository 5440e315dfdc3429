"""Launchers of MPI that do not say how many processes they have started, or whose variables meet a pod's."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from ..matrix import LAUNCHERS
from ..whole_jobs import run

from_conda_forge = pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba installs the other MPIs")

# Open MPI 5's own launcher, and MPICH's: (package, command, variables)
OTHERS = {
    "prterun": ("openmpi=5", "prterun --allow-run-as-root --map-by :oversubscribe -n 2", {}),
    "hydra": ("mpich", "mpiexec -n 2", {}),
    "hydra -pmi-port": ("mpich", "mpiexec -pmi-port -n 2", {}),
    "hydra in a pod": ("mpich", "mpiexec -n 2", {"RANK": "0", "WORLD_SIZE": "1"}),
}

backends = pytest.mark.parametrize(("asked", "backend"), [("", "mpi"), ("mpi", "mpi"), ("torch", "torch")])


def assert_one_job(prefix, environment, backend):
    outcome = run([*prefix, sys.executable, "-m", "tests.programs.report"], environment)
    expected = [f"rank {rank}: size 2, sum 2, {backend}, local size 2" for rank in range(2)]
    assert (outcome.status, sorted(re.findall(r"rank \d+: size .*", outcome.output))) == (0, expected), outcome.output


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    root = tmp_path_factory.mktemp("mpis")

    def prefix_of(package):
        if not (prefix := root / package.partition("=")[0]).exists():
            command = "micromamba create --quiet --yes --override-channels --channel conda-forge --prefix"
            with_dns = {name: value for name, value in os.environ.items() if name != "RES_OPTIONS"}  # see conftest.py
            subprocess.run([*command.split(), prefix, package], env=with_dns, check=True, timeout=600)
        return prefix

    return prefix_of


@pytest.mark.parametrize("launcher", ["mpirun"], indirect=True)
def test_pmix_alone_is_enough(launcher):
    """What prterun sets."""
    hidden = [f"--unset=OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    assert_one_job([*launcher.prefix.format(size=2).split(), "env", *hidden], launcher.environment(), "mpi")


@pytest.mark.soak
@from_conda_forge
@backends
@pytest.mark.parametrize("name", OTHERS)
def test_other_mpis_form_one_job(name, asked, backend, install):
    package, command, variables = OTHERS[name]
    prefix, (program, *options) = install(package), command.split()
    library = {"MPI4PY_LIBMPI": str(prefix / "lib" / "libmpi.so")}
    environment = LAUNCHERS["python"].environment(RANKGROUP_BACKEND=asked, **library, **variables)
    assert_one_job([str(prefix / "bin" / program), *options], environment, backend)
