"""`import overspill.torch as deepspeed`. The same scripts also run on DeepSpeed itself."""

import argparse
import importlib
import json
import os
import resource
import runpy
import signal
import sys

import models
import numpy as np
import pytest
import recipes
import torch
import transformers
from command import ROOT
from offloading import (
    MIB,
    assert_equal,
    assert_near,
    batch,
    class_of,
    gradients_of,
    load,
    saved,
    status_bytes,
    weights_of,
)
from torch.nn.utils import prune

import overspill.torch as deepspeed
from overspill import DivergedError, InputError, ResourceError, UnsupportedError, UsageError
from overspill.torch import OffloadAdamW, gather, is_offloaded, trainer, usage
from overspill.torch.ops.adam import DeepSpeedCPUAdam, FusedAdam

SMALL = {"memory": "7MiB", "threads": 1}
ROWS = models.rows([12] * 24)
ADAMW = {"type": "AdamW", "params": {"lr": 2e-3, "betas": [0.8, 0.95], "torch_adam": True}}
BASE = {"train_batch_size": 4, "gradient_accumulation_steps": 2, "optimizer": ADAMW}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": {"warmup_num_steps": 3} | params}}


def stage(number):
    return {"zero_optimization": {"stage": number}}


DECAY = scheduler("WarmupDecayLR", total_num_steps=6, warmup_min_lr=1e-4)
CONFIGS = {
    "decay": BASE | DECAY | stage(3) | {"gradient_clipping": 0.3},
    "unclipped": BASE | stage(1) | {"gradient_clipping": 0},
    "unmanaged": BASE | stage(2) | {"managed_gradient_accumulation": False},
}
OWN_PARTS = {
    "own": {},
    "warmup": scheduler("WarmupLR"),
    "cosine": scheduler("WarmupCosineLR", total_num_steps=6, warmup_min_ratio=0.1),
}
AUTO = dict.fromkeys(
    ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
) | {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}, **stage(2)}
AUTO_PARAMS = dict.fromkeys(["lr", "betas", "weight_decay"], "auto") | {"torch_adam": True}
AUTO_RATES = dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
UNDER_TRAINER = {
    "no-blocks": AUTO,
    "blocks": AUTO
    | {"optimizer": {"type": "AdamW", "params": AUTO_PARAMS}}
    | scheduler("WarmupDecayLR", **AUTO_RATES),
}
FLAGS = {"max_steps": 6, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
FLAGS |= {"learning_rate": 2e-3, "warmup_steps": 0.4, "weight_decay": 0.4, "max_grad_norm": 0.5}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    common, folder = {"model": models.folder("llama"), "rows": ROWS}, tmp_path_factory.mktemp("own")
    listed = {name: ("train", {"config": keys, "steps": 6}) for name, keys in CONFIGS.items()}
    for name, keys in OWN_PARTS.items():
        allowed = {"zero_allow_untested_optimizer": True}
        (folder / name).write_text(json.dumps(BASE | stage(2) | allowed | keys))
        listed[name] = "train_with_own_parts", {"config": folder / name, "scheduled": not keys}
    for name, keys in UNDER_TRAINER.items():
        listed[name] = "train_with_trainer", {"config": keys, "flags": FLAGS}
    return {name: (job, common | arguments) for name, (job, arguments) in listed.items()}


@pytest.fixture(scope="module")
def reference(jobs, tmp_path_factory):
    return recipes.ask_deepspeed(jobs, tmp_path_factory.mktemp("deepspeed"))


def offloaded_weights(model):
    assert all(map(is_offloaded, model.parameters()))
    return {name: gather(each) for name, each in model.named_parameters()}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_tutorials_loop_gives_what_deepspeed_gives(jobs, reference, name):
    ours = recipes.run_engine(deepspeed, offloaded_weights, **jobs[name][1], **SMALL)
    recipes.assert_same_run(ours, reference[name], models.folder("llama"))


@pytest.mark.filterwarnings("error:.*optimizer.step")
@pytest.mark.parametrize("name", OWN_PARTS)
def test_a_script_with_its_own_parts_gives_what_deepspeed_gives(jobs, reference, name):
    ours = recipes.run_engine_with_own_parts(deepspeed, offloaded_weights, **jobs[name][1], **SMALL)
    recipes.assert_same_run(ours, reference[name], models.folder("llama"))
    for our, their in zip(ours.log, reference[name].log, strict=True):
        assert our["facts"] == pytest.approx(their["facts"], rel=1e-9)


@pytest.mark.parametrize("name", UNDER_TRAINER)
def test_trainer_gives_what_it_gives_over_deepspeed(reference, folder, name):
    model = models.folder("llama")
    ours = recipes.run_trainer(model, ROWS, folder, trainer, deepspeed=UNDER_TRAINER[name], **FLAGS)
    recipes.assert_same_run(ours, reference[name], model)


def engine_for(keys=BASE, model=None, **arguments):
    model = load("llama", SMALL) if model is None else model
    return deepspeed.initialize(model=model, config=keys, **arguments)[0]


def run(engine, steps, weight=1):
    for step in steps:
        for part in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(**batch(2 * step + part, 8)).loss * weight)
            engine.step()
    return weights_of(engine.module)


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_16_bit_weights_train_as_plain_pytorch_does_with_fp32_masters(name):
    keys = BASE | {name: {"enabled": True, "initial_scale_power": 14}, "gradient_clipping": 0.3}
    dtype, scale = (torch.bfloat16, 1) if name == "bf16" else (torch.float16, 2**14)
    engine = engine_for(keys)
    ours, plain = run(engine, range(2)), load("llama")
    for each in plain.parameters():
        each.data = each.data.to(dtype)
    masters = [each.detach().float() for each in plain.parameters()]
    optimizer, start = torch.optim.AdamW(masters, 2e-3, (0.8, 0.95)), weights_of(plain)
    for step in range(2):
        for part in range(2):
            (plain(**batch(2 * step + part, 8)).loss / 2 * scale).backward()
        for master, each in zip(masters, plain.parameters(), strict=True):
            master.grad, each.grad = each.grad.float() / scale, None
        norm = torch.nn.utils.clip_grad_norm_(masters, 0.3)
        optimizer.step()
        for master, each in zip(masters, plain.parameters(), strict=True):
            each.data.copy_(master)
    assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=4e-3)
    assert {each.dtype for each in ours.values()} == {dtype} and not engine.skipped_steps
    # The masters are compared, since a move is less than the spacing of a norm's 16-bit weights.
    names, state = list(dict(plain.named_parameters())), engine.optimizer.state_dict()["state"]
    own = [state[index]["master"] for index in range(len(names))]
    moves = ({k: v - start[k] for k, v in zip(names, each, strict=True)} for each in (own, masters))
    assert_near(*moves, 2e-2)
    for key, master in zip(names, own, strict=True):
        assert (ours[key] - master).abs().le(master.abs() * torch.finfo(dtype).eps / 2 + 1e-7).all()


def test_overflows_skip_steps_and_lower_the_scale_or_end_the_run():
    def linear(keys):
        return engine_for(BASE | DECAY | stage(2) | keys, torch.nn.Linear(4, 1))

    def step(engine, value):
        for _ in range(2):
            engine.backward(engine(torch.full([4], value)).sum())
            engine.step()
        return engine.loss_scale, engine.was_step_applied(), engine.lr_scheduler.last_epoch

    engine = linear({"fp16": {"enabled": True, "auto_cast": True, "initial_scale_power": 15}})
    seen = [step(engine, 3.0) for _ in range(3)]  # 3 * 2**15 is past fp16's range
    assert seen == [(2**15, False, 0), (2**14, False, 0), (2**14, True, 1)]
    assert engine.get_global_grad_norm() == pytest.approx(37**0.5, rel=1e-3)
    before = weights_of(engine := linear({}))
    with pytest.raises(DivergedError, match="10 steps in a row"):
        for _ in range(10):
            step(engine, float("nan"))
    assert_equal(weights_of(engine), before)


def test_a_backward_pass_that_bypasses_the_engine_is_averaged_too():
    engine = engine_for(keys := BASE | {"gradient_clipping": 0})
    for part in range(2):
        engine(**batch(part, 8)).loss.backward()
        engine.step()
    assert_equal(weights_of(engine.module), run(other := engine_for(keys), [0]))
    assert engine.get_global_grad_norm() == other.get_global_grad_norm()


@pytest.mark.parametrize("kind", [FusedAdam, DeepSpeedCPUAdam, torch.optim.Adam])
def test_other_adams_become_offload_adamw_with_no_decay(kind):
    model = load("llama")
    engine = engine_for(
        BASE, model, optimizer=lambda parameters: kind(parameters, lr=1e-3), **SMALL
    )
    assert isinstance(engine.optimizer, OffloadAdamW)
    keys = BASE | {"optimizer": {"type": "Adam"}}
    assert_equal(run(engine, [0]), run(engine_for(keys), [0]))


RESUMED = (
    BASE | DECAY | {"fp16": {"enabled": True, "initial_scale_power": 9, "loss_scale_window": 1}}
)


def test_a_checkpoint_resumes_bit_for_bit(folder):
    run(first := engine_for(RESUMED), range(2))
    mine = {"args": argparse.Namespace(seed=1), "random": np.random.RandomState(1).get_state()}
    assert first.load_checkpoint(folder / "saved") == (None, None)
    first.save_checkpoint(folder / "saved", client_state=mine)
    wanted = run(first, range(2, 4))
    first.save_checkpoint(folder / "saved", 4, save_latest=False)
    assert sorted(os.listdir(folder / "saved")) == ["4", "global_step2", "latest"]

    path, found = (second := engine_for(RESUMED)).load_checkpoint(folder / "saved")
    assert path == str(folder / "saved/global_step2") and found["args"] == mine["args"]
    assert (found["random"][1] == mine["random"][1]).all()
    assert_equal(run(second, range(second.global_steps, 4)), wanted)
    assert second.loss_scale == first.loss_scale == 2**12

    (third := engine_for(RESUMED)).load_checkpoint(folder / "saved", "4", load_module_only=True)
    assert_equal(weights_of(third.module), wanted)
    assert not third.global_steps and not third.optimizer.state
    third.save_16bit_model(folder / "export")
    assert_equal(torch.load(folder / "export/pytorch_model.bin"), wanted)
    with pytest.raises(InputError, match="only one of the module and the checkpoint has"):
        engine_for(RESUMED, load("gpt2", SMALL)).load_checkpoint(folder / "saved")

    (folder / "saved/global_step2").rename(folder / "moved")
    for tag, words in [(None, "latest names, is missing"), ("global_step2", "step2 is missing")]:
        with pytest.raises(InputError, match=words):
            third.load_checkpoint(folder / "saved", tag)


def files_under(path):
    return {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}


def test_a_disk_error_or_ctrl_c_spares_the_last_checkpoint(folder, monkeypatch):
    run(engine := engine_for(BASE, load("llama"), memory="1GiB"), [0])
    engine.save_checkpoint(target := folder / "saved", "last")
    (target / "last/notes.txt").write_text("mine")
    before = files_under(target)
    run(engine, [1])
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, 1)
    for name, client_state, most in (
        ("module.safetensors", {}, 1),
        ("client_0", {0: torch.ones(4 * MIB)}, 9),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most * MIB, limits[1]))
        try:
            with pytest.raises(ResourceError, match=f"cannot write .*{name}.*too large"):
                engine.save_checkpoint(target, "last", client_state)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.optimizer, "state_dict", lambda: signal.raise_signal(signal.SIGINT))
        engine.save_checkpoint(target)
    assert files_under(target) == before and len(os.listdir(target)) == 2
    engine.save_checkpoint(target, "last")
    assert files_under(target).keys() == before.keys() and files_under(target) != before


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction"),
        (
            {"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}},
            "adam_w_mode",
        ),
        ({"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}, "grad_accum"),
        ({"data_types": {"buffer_dtype": "bf16"}}, "buffer_dtype"),
        (scheduler("WarmupDecayLR", total_num_steps="auto"), "total_num_steps"),
        ({"train_micro_batch_size_per_gpu": 3}, "train_batch_size"),
    ],
)
def test_a_key_that_cannot_be_obeyed_is_refused_by_name(keys, named):
    with pytest.raises((UnsupportedError, InputError), match=named):
        engine_for(BASE | keys, torch.nn.Linear(4, 4))


def test_wrong_calls_are_refused_by_name():
    model, halved = torch.nn.Linear(4, 4), BASE | {"bf16": {"enabled": True}}
    for named, call in {
        "SGD would get no fp32": lambda: engine_for(halved, model, optimizer=torch.optim.SGD),
        "not a str": lambda: deepspeed.init_inference("gpt2"),
        "configuration once": lambda: deepspeed.initialize(model=model),
        "no argument dtpye": lambda: deepspeed.init_inference(model, dtpye=torch.half),
        "int8": lambda: deepspeed.init_inference(model, dtype=torch.int8),
        "quant": lambda: deepspeed.init_inference(model, quant={"enabled": True}),
        "checkpoint is not": lambda: deepspeed.init_inference(model, {"checkpoint": "list.json"}),
        "adam_w_mode": lambda: FusedAdam(model.parameters(), adam_w_mode=False, weight_decay=0.1),
        "has no optimizer": lambda: engine_for({"train_batch_size": 1}, model).step(),
    }.items():
        with pytest.raises((UnsupportedError, UsageError), match=named):
            call()


def test_both_entry_points_infer_with_no_optimizer(folder):
    (file := folder / "config").write_text(
        f"""\ufeff{{  # as people type it
        dtype: "bfloat16", replace_with_kernel_inject: true,
        zero_optimization: {{stage: 3, offload_param: {{device: "nvme", nvme_path: "{folder}"}}}},
        }}"""
    )
    ids, policy = batch(0, 5)["input_ids"], {torch.nn.Linear: ("o_proj",)}
    zero, *rest = deepspeed.initialize(model=load("llama"), config={"train_batch_size": 1}, **SMALL)
    from_file = deepspeed.init_inference(load("llama"), file, **SMALL)
    assert rest == [None] * 3 and usage(from_file)["offload_dir"] == str(folder)
    for engine, dtype in [
        (zero, torch.float32),
        (deepspeed.init_inference(load("llama", SMALL), injection_policy=policy), torch.float32),
        (deepspeed.init_inference(load("llama"), dtype=torch.half, mp_size=1, **SMALL), torch.half),
        (from_file, torch.bfloat16),
    ]:
        plain = load("llama").to(dtype)
        assert all(map(is_offloaded, engine.parameters())) and engine.dtype == dtype
        assert_equal(engine(ids).logits, plain(ids).logits)
        assert_equal(*(each.generate(ids, max_new_tokens=3) for each in (engine, plain)))


class Parts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        late = torch.empty(8, 8)
        self.late = torch.nn.Parameter(late)
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
        torch.nn.init.orthogonal_(late)  # through another tensor, after the module has taken it
        self.t5 = class_of("t5").from_pretrained(saved("t5"))

    def forward(self, states):
        return self.layer(states @ self.late)


def test_zero_init_builds_what_pytorch_builds():
    torch.manual_seed(0)
    with deepspeed.zero.Init(enabled=False):
        plain = Parts()
    torch.manual_seed(0)
    with deepspeed.zero.Init(**SMALL):
        ours = Parts()
        assert all(map(is_offloaded, [*ours.layer.parameters(), *ours.t5.parameters()]))
    assert usage(ours)["disk_bytes"] == 0 and is_offloaded(ours.late)
    assert not any(map(is_offloaded, [*plain.parameters(), *Parts().parameters()]))
    assert_equal(weights_of(ours), weights_of(plain))
    with deepspeed.zero.GatheredParameters(ours.parameters(), modifier_rank=0):
        for each in ours, plain:
            each.late.data[0] += 1
    assert_equal(ours(states := torch.randn(3, 8)), plain(states))

    with deepspeed.zero.Init(config_dict_or_path={"bf16": {"enabled": True}}):
        first = torch.nn.Linear(4, 4)
    with deepspeed.zero.Init(dtype=torch.bfloat16):
        both = torch.nn.Sequential(first, torch.nn.Linear(4, 4))
    assert usage(both) and {each.dtype for each in both.parameters()} == {torch.bfloat16}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    "derive",
    [
        torch.nn.utils.weight_norm,
        torch.nn.utils.parametrizations.weight_norm,
        torch.nn.utils.parametrizations.spectral_norm,
        torch.nn.utils.parametrizations.orthogonal,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_weights_that_are_derived_from_parameters(derive, early):
    def built():
        torch.manual_seed(0)
        return derive(torch.nn.Linear(8, 8))

    with deepspeed.zero.Init(enabled=early, **SMALL):
        ours = built()
    for each in deepspeed.offload(ours, **SMALL), (plain := built()):
        each(torch.arange(8.0)).square().sum().backward()
    assert all(map(is_offloaded, ours.parameters()))
    assert_equal(gradients_of(ours), gradients_of(plain))


def test_comm_is_a_module():
    dist = importlib.import_module("overspill.torch.comm")
    dist.init_distributed()
    dist.all_reduce(total := torch.ones(1), dist.ReduceOp.SUM)
    assert (dist.get_world_size(), dist.get_local_rank(), total) == (1, 0, 1)


def test_transformers_loads_offloaded_while_a_stage_3_config_lives():
    config = deepspeed.HfDeepSpeedConfig(stage(3), **SMALL)
    assert usage(class_of("t5").from_pretrained(saved("t5")))["budget_bytes"] == 7 * MIB
    del config
    assert not any(map(is_offloaded, load("t5").parameters()))


@pytest.mark.memory
def test_building_stepping_saving_and_loading_never_hold_the_model(folder):
    def life(layers, memory):
        with deepspeed.zero.Init(memory=memory):
            model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(layers)))
        engine = engine_for(BASE | {"gradient_accumulation_steps": 1}, model)
        engine.backward(engine(torch.ones(512)).sum())
        engine.step()
        engine.save_checkpoint(folder / "saved")
        engine.load_checkpoint(folder / "saved")

    life(1, "16MiB")
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = status_bytes("VmRSS")
    life(96, "16MiB")  # 96 MiB of weights, and 384 MiB with their gradients and moments
    assert status_bytes("VmHWM") - before < 80 * MIB


def test_the_pipeline_example(tmp_path, monkeypatch, capsys):
    path = str(models.with_byte_tokens(tmp_path / "model"))
    monkeypatch.setattr(sys, "argv", ["", path, "Hello"])
    names = runpy.run_path(str(ROOT / "examples/offload_pipeline.py"))
    stock = transformers.pipeline("text-generation", path)
    wanted = stock("Hello", max_new_tokens=20, do_sample=False)[0]["generated_text"]
    assert capsys.readouterr().out == wanted + "\n"
    assert usage(names["pipe"].model)["budget_bytes"] == 512 * MIB
