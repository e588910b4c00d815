"""Fixtures for overspill.torch."""

import tempfile
from pathlib import Path

import pytest
import torch
from command import BUILD

from overspill.torch import _fetching


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """On a disk, which /tmp may not be. It holds the default offload folder."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on more, PyTorch's own sums do not repeat bit for bit
    with tempfile.TemporaryDirectory(prefix="offload-", dir=BUILD) as path:
        monkeypatch.setenv("XDG_CACHE_HOME", path)
        yield Path(path)
    torch.set_num_threads(threads)


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes most matrices of these models count as large."""
    monkeypatch.setattr(_fetching, "PIECE_BYTES", 48 << 10)


@pytest.fixture(autouse=True)
def no_group_left(monkeypatch):
    """`initialize` starts one, even for a single rank."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
