"""DeepSpeed's entry points, for `import overspill.torch as deepspeed`."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from torch.nn import Module
from torch.optim import Optimizer

from ..errors import UnsupportedError, UsageError
from ._building import Budget, heap_for, place_as, split_budget
from ._config import Config, ConfigSource, Schedule
from ._engine import DeepSpeedEngine, InferenceEngine
from ._launch import compute_device, init_distributed, rank_count
from ._model import budget_of
from ._takeover import take_over

# Of init_inference. They choose kernels and their buffers, or divide the work among GPUs.
_NOT_NEEDED = {
    *("replace_with_kernel_inject", "kernel_inject", "replace_method", "enable_cuda_graph"),
    *("injection_policy", "injection_dict", "injection_policy_tuple", "args", "return_tuple"),
    *("use_triton", "triton_autotune", "triangular_masking", "tm", "transposed_mode"),
    *("max_out_tokens", "max_tokens", "min_out_tokens", "min_tokens", "keep_module_on_host"),
    *("tensor_parallel", "tp", "mp_size", "training_mp_size", "base_dir", "set_empty_params"),
    *("moe", "ep_size", "ep_group", "ep_mp_group", "moe_experts", "moe_type"),
}
_REFUSED = "checkpoint", "ckpt_config", "checkpoint_config", "save_mp_checkpoint_path", "mpu"


def _check_module(model: object, instead: str) -> None:
    if not isinstance(model, Module):
        raise UsageError(
            f"the model is a torch.nn.Module, and not a {type(model).__name__}; for a folder or a "
            f"hub name, use overspill.torch.from_pretrained or overspill.{instead}"
        )
    if next(model.parameters(), None) is None:
        raise UsageError(f"this {type(model).__name__} has no parameter")


def _one_source(*candidates: ConfigSource | None) -> ConfigSource:
    given = [each for each in candidates if each is not None]
    if len(given) != 1:
        raise UsageError("give the configuration once: as config, or as args.deepspeed_config")
    return given[0]


def _optimizer_for(config: Config, given: Any, parameters: Iterable[Any]) -> Optimizer | None:
    if given is None:
        return config.make_optimizer(parameters) if config.settings.has_optimizer else None
    optimizer: Optimizer = given if isinstance(given, Optimizer) else given(parameters)
    take_over(optimizer)
    config.check_optimizer(optimizer)
    return optimizer


def _scheduler_for(config: Config, given: Any, optimizer: Optimizer | None) -> Any:
    if optimizer is None:
        return None
    if given is None:
        return Schedule(optimizer, config) if config.settings.has_scheduler else None
    return given if hasattr(given, "step") else given(optimizer)


def initialize(
    args: Any = None,
    model: Any = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
    **budget: Unpack[Budget],
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Offloads a module. Returns the engine, its optimizer, its data loader and its scheduler.

    The keywords of `offload` give the budget. An optimizer or a scheduler, or a function that makes
    one, goes before the configuration's. With no optimizer from either, the engine only infers.
    """
    _check_module(model, "initialize")
    if mpu is not None or mesh_param is not None:
        raise UnsupportedError("ranks divide only the data, so there is no mpu or mesh_param")
    source = _one_source(config, config_params, getattr(args, "deepspeed_config", None))
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    read = Config(source, to_train=True, ranks=rank_count())
    place_as(model, heap_for(budget_of(model), budget, read), read.dtype)
    model.to(compute_device())
    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    optimizer = _optimizer_for(read, optimizer, parameters)
    lr_scheduler = _scheduler_for(read, lr_scheduler, optimizer)
    engine = DeepSpeedEngine(model, read, source, optimizer, lr_scheduler, collate_fn)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, optimizer, engine.training_dataloader, lr_scheduler


def _type_name(dtype: object) -> str | None:
    name = str(dtype).lower().removeprefix("torch.")
    if name == "int8":
        raise UnsupportedError("dtype int8 is not supported; overspill.init_inference can quantize")
    return None if dtype is None else {"half": "f16", "float": "f32"}.get(name, name)


def _inference_config(config: ConfigSource | None, keywords: dict[str, Any]) -> Config:
    if unknown := keywords.keys() - {*_NOT_NEEDED, *_REFUSED, "dtype", "quant", "zero"}:
        raise UsageError(f"init_inference has no argument {min(unknown)}")
    keys = dict(config) if isinstance(config, Mapping) else {}
    if differing := [name for name in keywords if keys.get(name, keywords[name]) != keywords[name]]:
        raise UsageError(f"{differing[0]} has one value in config, and another beside it")
    keys = {name: value for name, value in (keys | keywords).items() if name not in _NOT_NEEDED}
    if refused := [name for name in _REFUSED if keys.pop(name, None)]:
        raise UnsupportedError(
            f"{refused[0]} is not supported; overspill.torch.from_pretrained loads a model that "
            "is too large for RAM"
        )
    if "zero" in keys:
        keys["zero_optimization"] = keys.pop("zero")
    dtype = _type_name(keys.pop("dtype", None))
    if config is None or isinstance(config, Mapping):
        return Config(keys, to_train=False, dtype=dtype)
    if keys:
        raise UsageError(f"beside a file, {min(keys)} has to be in that file")
    return Config(config, to_train=False, dtype=dtype)


def init_inference(
    model: Module, config: ConfigSource | None = None, **keywords: Any
) -> InferenceEngine:
    """Offloads a module in place, and builds no optimizer.

    The keywords of `offload` give the budget. Without `dtype`, the weights keep their type.
    """
    _check_module(model, "init_inference")
    budget = split_budget(keywords)
    read = _inference_config(config, keywords)
    heap = heap_for(budget_of(model), budget, read)
    place_as(model, heap, None)
    if any(read.dtype not in (None, p.dtype) for p in model.parameters() if p.is_floating_point()):
        place_as(model.to(read.dtype), heap, None)
    return InferenceEngine(model.to(compute_device()), read)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", metavar="FILE", help="a DeepSpeed configuration")
    return parser
