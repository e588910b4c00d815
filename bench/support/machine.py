"""The machine that is being measured."""

import os
import platform
import re
from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30
CPU_INFO = Path("/proc/cpuinfo").read_text()
HAS_BF16 = "avx512_bf16" in CPU_INFO
THREADS = len(os.sched_getaffinity(0))


def _bytes_in(file: str, field: str) -> int:
    words = Path(file).read_text().split()
    return int(words[words.index(f"{field}:") + 1]) * 1024


def resident_bytes(field: str, process: int | str = "self") -> int:
    """VmRSS, or VmHWM for the peak."""
    return _bytes_in(f"/proc/{process}/status", field)


def available_memory() -> int:
    return _bytes_in("/proc/meminfo", "MemAvailable")


def ample_memory() -> int:
    """A budget of nearly all that is free."""
    return available_memory() * 95 // 100


def description() -> str:
    name = re.search(r"model name\s*: (.*)", CPU_INFO)
    levels = {"avx512_bf16": "AVX-512 BF16", "avx512f": "AVX-512", "avx2": "AVX2"}
    level = next((levels[flag] for flag in levels if flag in CPU_INFO), platform.machine())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    processor = name[1] if name else "a processor"
    return f"{THREADS} cores of {processor} with {level}, and {memory:.0f} GiB of RAM"
