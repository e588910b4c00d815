"""What scripts ask of DeepSpeed's accelerator: this rank's GPU, or else the CPU."""

from typing import Any

import torch

from ._launch import compute_device


class Accelerator:
    """It also has the functions of `torch.cuda` or `torch.cpu`, such as `synchronize`."""

    def __init__(self) -> None:
        self._type = compute_device().type

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.get_device_module(compute_device()), name)

    def device_name(self, device_index: int | None = None) -> str:
        numbered = device_index is not None and self._type != "cpu"
        return f"{self._type}:{device_index}" if numbered else self._type

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "gloo" if self._type == "cpu" else "nccl"

    def manual_seed_all(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed = manual_seed_all

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()


def get_accelerator() -> Accelerator:
    return Accelerator()
