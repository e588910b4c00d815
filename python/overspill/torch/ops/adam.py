"""DeepSpeed's two Adams, as OffloadAdamW with their arguments and defaults."""

from typing import Any

from torch.optim.optimizer import ParamsT

from ...errors import UnsupportedError
from .._adamw import OffloadAdamW


class FusedAdam(OffloadAdamW):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        **budget: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **budget)
        if not all(group.get("bias_correction", bias_correction) for group in self.param_groups):
            raise UnsupportedError("OffloadAdamW cannot do without bias_correction")
        if not adam_w_mode and any(group["weight_decay"] for group in self.param_groups):
            raise UnsupportedError("OffloadAdamW's weight decay is decoupled, as in adam_w_mode")


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
        **budget: Any,
    ) -> None:
        if not fp32_optimizer_states:
            raise UnsupportedError("OffloadAdamW cannot do without fp32_optimizer_states")
        given = lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        super().__init__(model_params, *given, **budget)
