"""The command under Open MPI's mpirun, with ranks that talk only within this machine.

on(3)("eval", folder, data=path).rows       # `on` is a fixture; as `overspill`, on 3 ranks
on(2, each="ulimit -f 9")(...)              # shell code that each rank runs first, with $RANK
"""

import dataclasses
import shutil

import pytest
from command import PATIENCE_SECONDS, Command

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1"]
ONE_HOST = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
# Otherwise mpirun takes two seconds over ending a failed job.
PROMPT_END = ["--mca", "odls_base_sigkill_timeout", "0"]


@dataclasses.dataclass
class Launched(Command):
    ranks: int
    each: str = ""
    options: tuple = (*ONE_HOST, "--bind-to", "none")

    def line(self, *arguments, **flags):
        shell = ["sh", "-c", f'RANK=$OMPI_COMM_WORLD_RANK\n{self.each}\nexec "$@"', "sh"]
        launch = [*MPIRUN, *PROMPT_END, *self.options, "-n", str(self.ranks), *shell]
        return ["timeout", str(PATIENCE_SECONDS), *launch, *super().line(*arguments, **flags)]

    def environment(self, changes=None):
        # Open MPI leaves memory of its own at exit.
        return super().environment({"ASAN_OPTIONS": "detect_leaks=0"} | (changes or {}))


def ranks_of(overspill):
    if (
        not shutil.which("mpirun")
        or not overspill.program.with_name("liboverspill-mpi.so").exists()
    ):
        pytest.skip("this build has no MPI")
    return lambda ranks, **how: Launched(overspill.program, overspill.cache, ranks, **how)
