"""File systems that this machine lacks, imitated by replacing functions of the C library."""

import os
from pathlib import Path

import models
import pytest
from command import run

NO_LOCKS = """
#include <errno.h>
int flock(int descriptor, int operation) { errno = ENOLCK; return -1; }
"""
# Drive C: is full.
WSL2 = """
#include <string.h>
#include <sys/syscall.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <fcntl.h>
#include <unistd.h>
int uname(struct utsname *kernel) {
    syscall(SYS_uname, kernel);
    strcpy(kernel->release, "6.6.87.2-microsoft-standard-WSL2");
    return 0;
}
int stat(const char *path, struct stat *status) {
    return fstatat(AT_FDCWD, strcmp(path, "/mnt/c") ? path : "/proc", status, 0);
}
int statfs(const char *path, struct statfs *system) {
    *system = (struct statfs){.f_frsize = 4096, .f_blocks = 1 << 26, .f_bavail = 2};
    return strcmp(path, "/mnt/c") ? syscall(SYS_statfs, path, system) : 0;
}
"""


@pytest.fixture
def quantize(overspill, tmp_path, offload):
    data = models.write_rows(tmp_path / "rows.jsonl", models.rows([9]))

    def under(source, status=0, **variables):
        library = tmp_path / "imitation.so"
        run("cc", "-shared", "-fPIC", "-o", library, "-xc", "-", input=source)
        env = {"LD_PRELOAD": library, "ASAN_OPTIONS": "verify_asan_link_order=0"} | variables
        flags = {"data": data, "quantize": "int8", "offload_dir": offload}
        return overspill("eval", models.folder("llama"), env=env, status=status, **flags)

    return under


def test_quantizing_needs_no_locks(quantize, offload):
    first = quantize(NO_LOCKS)
    (entry,) = offload.glob("*/*.weights")
    growing, left = entry.with_name("growing.partial"), entry.with_name("left.partial")
    growing.touch()
    left.touch()
    os.utime(growing, (2**32, 2**32))
    os.utime(left, (0, 0))
    second = quantize(NO_LOCKS)
    assert "Quantizing the weights" not in second.stderr
    assert second.rows[0]["loss"] == first.rows[0]["loss"]
    assert list(offload.glob("*/*.partial")) == [growing]


def test_wsl2_has_only_the_space_of_its_windows_drive(quantize, offload):
    if offload.stat().st_dev != Path("/").stat().st_dev:
        pytest.skip("the build is not on the root file system")
    assert "8 KiB is free on the Windows drive" in quantize(WSL2, status=1).stderr
    assert "cannot use /mnt/q" in quantize(WSL2, status=1, OVERSPILL_WSL_DRIVE="/mnt/q").stderr
    assert quantize(WSL2, OVERSPILL_WSL_DRIVE="/").rows
