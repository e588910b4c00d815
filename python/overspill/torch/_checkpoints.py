"""Checkpoints that are whole or absent, on any number of ranks."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..errors import ResourceError
from ._interrupts import uninterrupted
from ._launch import rank_count
from ._mapped import UncachedWriter
from ._saving import staging, sync, writing


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all ranks. An error within, on any of them, is raised on all."""

    def tell(outcome: str | None) -> list[str | None]:
        outcomes = [outcome] * rank_count()
        if len(outcomes) > 1:
            dist.all_gather_object(outcomes, outcome)
        return outcomes

    try:
        yield
    except Exception as error:
        tell(str(error) or repr(error))
        raise
    for rank, failure in enumerate(tell(None)):
        if failure:
            raise ResourceError(f"rank {rank} has failed: {failure}")


def save_pickle(value: Any, path: Path) -> None:
    """`torch.save`. The file is whole, or as it was."""
    with staging(path.parent) as staged:
        with writing(staged / path.name) as file:
            try:
                torch.save(value, file)
            except RuntimeError as error:  # it goes on to close its archive, and complains of that
                if isinstance(error.__context__, OSError | KeyboardInterrupt):
                    raise error.__context__ from None
                raise
            UncachedWriter(file).sync()
        (staged / path.name).replace(path)
    sync(path.parent)


def _replace(folder: Path, staged: Path, own_names: str) -> None:
    for each in [*staged.rglob("*"), staged]:
        sync(each)
    if not folder.exists():
        staged.rename(folder)
        sync(folder.parent)
        return
    earlier = folder.with_name(f".replaced-{folder.name}")
    shutil.rmtree(earlier, ignore_errors=True)
    try:
        folder.rename(earlier)
        staged.rename(folder)
    finally:
        if not folder.exists():
            earlier.rename(folder)
    for each in earlier.iterdir():
        if not (os.path.lexists(folder / each.name) or re.fullmatch(own_names, each.name)):
            each.rename(folder / each.name)
    sync(folder.parent)
    shutil.rmtree(earlier, ignore_errors=True)


@contextlib.contextmanager
def whole_folder(folder: Path, leads: bool, own_names: str) -> Iterator[Path]:
    """Gives all ranks a hidden folder of that name, which the rank that `leads` then puts in place.

    Of an earlier folder there, the files stay whose names do not match `own_names`.
    """
    hidden = folder.with_name(f".partial-{folder.name}")
    try:
        with together():
            if leads:
                if folder.is_file():
                    raise ResourceError(f"{folder} is a file, and not a folder")
                shutil.rmtree(hidden, ignore_errors=True)  # of a process that was killed
                (hidden / folder.name).mkdir(parents=True)
        with together():
            yield hidden / folder.name
        with together(), uninterrupted():
            if leads:
                _replace(folder, hidden / folder.name, own_names)
    finally:
        if leads:
            shutil.rmtree(hidden, ignore_errors=True)
