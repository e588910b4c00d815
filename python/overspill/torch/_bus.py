"""All that is asked of CUDA itself: pinned memory, a stream for uploads, and events."""

from typing import Any

import torch
from torch import Tensor

DEVICE_TYPES = {"cuda"}


def pinned(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)


class Bus:
    def __init__(self, device: torch.device) -> None:
        self._device, self._runtime = device, torch.get_device_module(device)
        self._uploads = self._runtime.Stream(device)

    def free_bytes(self) -> int:
        return int(self._runtime.mem_get_info(self._device)[0])

    def allocate(self, length: int, dtype: torch.dtype) -> Tensor:
        """Room for an upload. Ops that are still queued may be using the same memory."""
        with torch.inference_mode(False):  # it may be kept beyond that mode
            room = torch.empty(length, dtype=dtype, device=self._device)
        self._uploads.wait_stream(self._runtime.current_stream(self._device))
        return room

    def send(self, to: Tensor, source: Tensor) -> Any:
        """Queues a copy. Until the returned event, `to` is not ready and `source` must stay."""
        with self._runtime.stream(self._uploads):
            to.copy_(source, non_blocking=True)
        return self._uploads.record_event()

    def hand_to_ops(self, uploaded: Tensor, event: Any) -> None:
        """The card waits for the event. The host does not."""
        ops = self._runtime.current_stream(self._device)
        ops.wait_event(event)
        uploaded.record_stream(ops)  # in case the caller has changed streams since

    def finish_uploads(self) -> None:
        """Before any later op."""
        self._runtime.current_stream(self._device).wait_stream(self._uploads)

    @staticmethod
    def wait_on_host(event: Any) -> None:
        event.synchronize()
