"""Runs of a tensor's elements in row-major order, whatever its strides and its device."""

from collections.abc import Iterator

from torch import Tensor


def _blocks(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """A few views that hold the elements from `start` to `stop`."""
    if tensor.is_contiguous() or tensor.dim() == 1:
        yield tensor.view(-1)[start:stop]
        return
    width = tensor[0].numel()
    (first, head), (last, tail) = divmod(start, width), divmod(stop, width)
    if head:
        yield from _blocks(tensor[first], head, tail if first == last else width)
        first += 1
    if first < last:
        yield tensor[first:last]
    if tail and first <= last:
        yield from _blocks(tensor[last], 0, tail)


def _pairs(tensor: Tensor, start: int, run: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    at = 0
    for block in _blocks(tensor.detach(), start, start + len(run)):
        yield block, run[at : at + block.numel()].view(block.shape)
        at += block.numel()


def read(tensor: Tensor, start: int, into: Tensor) -> None:
    for block, part in _pairs(tensor, start, into):
        part.copy_(block)


def write(tensor: Tensor, start: int, run: Tensor) -> None:
    for block, part in _pairs(tensor, start, run):
        block.copy_(part)
