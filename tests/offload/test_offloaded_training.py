"""Training an offloaded model, against plain PyTorch and across budgets."""

import copy
import gc
import os
import resource
import signal

import peft
import pytest
import torch
import transformers
from offloading import (
    AMPLE,
    CONFIGS,
    MIB,
    TIGHT,
    assert_equal,
    assert_near,
    batch,
    gradients_of,
    load,
    optimizer_of,
    status_bytes,
    train,
    weights_of,
)

from overspill import BudgetError, ResourceError, UsageError
from overspill.torch import (
    OffloadAdamW,
    _heap,
    from_pretrained,
    gather,
    is_offloaded,
    load_mapped,
    usage,
)

# The models' largest matrices are 512,000 bytes, and are not cut.
SMALL = {"memory": "5MiB", "threads": 1}


def trained(name, budget, steps=3, prepare=None, kind=OffloadAdamW, loading=None, **options):
    """test_offload_adamw.py checks OffloadAdamW on ordinary tensors against AdamW."""
    model = load(name, budget, **loading or {}).train()
    torch.manual_seed(0)
    model = (prepare and prepare(model)) or model
    figures = train(model, optimizer_of(model, kind), range(steps), **options)
    if budget in (SMALL, TIGHT):
        assert usage(model)["peak_memory_bytes"] <= usage(model)["budget_bytes"]
        assert usage(model)["disk_written_bytes"] > MIB
    return figures, weights_of(model)


@pytest.mark.parametrize("name", CONFIGS)
def test_steps_give_the_bits_of_plain_pytorch_in_any_budget(name):
    wanted = trained(name, None)
    assert_equal(trained(name, AMPLE), wanted)
    assert_equal(trained(name, {"memory": "7MiB", "threads": 1}), wanted)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_cut_ops_give_pytorchs_gradients_and_the_same_bits_in_any_budget(
    small_pieces, name, autocast
):
    def gradients(budget):
        model = load(name, budget)
        with torch.autocast("cpu", enabled=autocast):
            model(**batch(0)).loss.backward()
        return gradients_of(model)

    assert_near(gradients(TIGHT), gradients(None), 2e-2 if autocast else 1e-5)
    assert_equal(*(trained(name, each, 2, autocast=autocast) for each in (TIGHT, AMPLE)))


def test_a_large_bf16_weight_trains_from_its_place_in_the_file(tmp_path):
    """Its pages are read with no staging, and so start where a disk block does."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **CONFIGS["llama"], vocab_size=17000)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path)

    def run(model):
        optimizer = optimizer_of(model)
        for step in range(2):
            model(**batch(step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(model)

    wanted = run(copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)))
    model = from_pretrained(tmp_path, memory="25MiB", threads=1)
    assert_equal(run(model), wanted)
    assert usage(model)["disk_written_bytes"] > 4 * MIB


def checkpointed(reentrant):
    return lambda model: model.activation_checkpointing_enable(
        activation_checkpointing_kwargs={"use_reentrant": reentrant}
    )


def edited(model):
    """Grown, changed, partly frozen, and with a layer that is used and one that is not."""
    model.resize_token_embeddings(1010, mean_resizing=False)
    layers = model.model.layers
    layers[0].requires_grad_(False)
    layers[1].mlp = torch.nn.Sequential(layers[1].mlp, torch.nn.Linear(128, 128))
    layers[2].mlp.up_proj.weight.data[:5] = 0
    torch.nn.init.normal_(layers[2].mlp.down_proj.weight, std=0.01)
    model.unused = torch.nn.Linear(3, 3)


def with_lora(model):
    config = peft.LoraConfig(target_modules="all-linear", r=64, modules_to_save=["norm"])
    return peft.get_peft_model(model, config)


VARIANTS = {
    "autocast": {"autocast": True},
    "kept gradients": {"set_to_none": False},
    "checkpointing": {"prepare": checkpointed(False)},
    "reentrant checkpointing": {"prepare": checkpointed(True), "autocast": True},
    "edited": {"prepare": edited},
    "lora": {"prepare": with_lora},
    "eval mode": {"prepare": lambda model: model.eval()},
    "cast afterwards": {"prepare": lambda model: model.double().float()},
    "AdamW": {"kind": torch.optim.AdamW},
    "fused AdamW": {"kind": lambda *a, **k: torch.optim.AdamW(*a, **k, fused=True)},
    "foreach AdamW": {"kind": lambda *a, **k: torch.optim.AdamW(*a, **k, foreach=True)},
    "SGD": {"kind": lambda *a, **k: torch.optim.SGD(*a, **k, momentum=0.9)},
    "Adafactor": {"kind": torch.optim.Adafactor},
}


@pytest.mark.parametrize("options", VARIANTS.values(), ids=list(VARIANTS))
def test_stock_code_runs_unchanged(options):
    assert_equal(trained("llama", SMALL, **options), trained("llama", None, **options))


def test_16_bit_weights_keep_fp32_masters():
    def run(budget):
        model = load("llama", budget, dtype=torch.bfloat16)
        optimizer = optimizer_of(model)
        for step in range(3):  # unclipped, since PyTorch rounds the clipped gradient
            model(**batch(step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            model.model.norm.weight.data[:3] = step
        return weights_of(model), optimizer.state_dict()["state"]

    ours = run(TIGHT)
    assert_equal(ours, run(None))
    assert ours[1][0]["master"].dtype == torch.float32


def test_layers_that_are_added_join_the_budget():
    model = with_lora(load("llama", SMALL))
    optimizer = optimizer_of(model)
    train(model, optimizer, [0])
    assert all(map(is_offloaded, model.parameters()))
    assert optimizer.usage()["budget_bytes"] == 5 * MIB
    with pytest.raises(UsageError, match="is shared"):
        train(model, optimizer_of(model, memory="1GiB"), [0])


def test_clipping_and_the_step_leave_the_disk_to_the_next_pass():
    def moved():
        return usage(model)["disk_read_bytes"]

    model = load("llama", SMALL)
    train(model, optimizer := optimizer_of(model), range(2))
    model(**batch(0)).loss.backward()
    gradient, before = gather(model.lm_head.weight.grad), moved()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    assert moved() - before < MIB // 2  # what was being read ahead
    assert_equal(gather(model.lm_head.weight.grad), gradient * (0.01 / (norm + 1e-6)))


def test_inference_gets_the_ram_and_training_goes_on_bit_for_bit():
    def read_by_a_pass():
        before = usage(model)["disk_read_bytes"]
        with torch.no_grad():
            model(**batch(0))
        return usage(model)["disk_read_bytes"] - before

    model = load("llama", {"memory": "6MiB", "threads": 1}).train()
    figures = train(model, optimizer := optimizer_of(model), range(2))
    model.eval()
    reads = [read_by_a_pass() for _ in range(4)]
    assert reads[0] > MIB and reads[-1] == 0
    figures += train(model.train(), optimizer, [2])
    held = usage(model)["disk_bytes"]
    model.free_optimizer_and_scheduler()
    assert usage(model)["disk_bytes"] <= model.get_memory_footprint() + MIB // 8 < held / 2
    assert_equal((figures, weights_of(model)), trained("llama", None))
    with pytest.raises(UsageError, match="closed"):
        optimizer.step()


def test_a_copy_shares_the_budget_and_keeps_its_weights():
    model = load("llama", SMALL)
    reference = copy.deepcopy(model)
    train(model, optimizer_of(model), range(2))
    assert_equal(weights_of(reference), weights_of(load("llama")))
    train(reference, optimizer_of(reference), range(2))
    assert_equal(weights_of(reference), weights_of(model))
    other = load("gpt2", {"share": model})
    assert usage(other)["array_bytes"] == usage(reference)["array_bytes"]


@pytest.mark.parametrize("name", ["t5", "mixtral"])
def test_a_checkpoint_resumes_bit_for_bit_with_or_without_a_budget(folder, name):
    budget = {"memory": "7MiB", "threads": 1}
    model = load(name, budget).train()
    figures = train(model, optimizer := optimizer_of(model), range(2))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "saved")
    wanted = trained(name, None)
    for other in budget, None:
        model, loaded = load(name, other).train(), load_mapped(folder / "saved")
        optimizer = optimizer_of(model)
        optimizer.load_state_dict(loaded["optimizer"])
        model.load_state_dict(loaded["model"])
        assert_equal((figures + train(model, optimizer, [2]), weights_of(model)), wanted)


def test_a_full_disk_is_an_error_after_which_training_goes_on(request):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
    model = load("llama", SMALL).train()
    figures = train(model, optimizer := optimizer_of(model), range(2))
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 4, limits[1]))
    with pytest.raises((ResourceError, BudgetError), match="spill"):
        train(model, optimizer, [2])
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for _ in range(3):  # writes that were under way have failed too
        try:
            optimizer.zero_grad()
            figures += train(model, optimizer, [2])
            break
        except ResourceError:
            pass
    assert_equal((figures, weights_of(model)), trained("llama", None))


def test_ctrl_c_in_a_pass_leaves_nothing_behind(monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    model, call = load("llama", SMALL).train(), _heap.call
    figures = train(model, optimizer := optimizer_of(model), range(2))
    for last in range(1, 400, 23):
        left = iter(range(last, -1000, -1))

        def interrupted(*arguments, left=left):
            result = call(*arguments)
            if not next(left):
                signal.raise_signal(signal.SIGINT)
            return result

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_heap, "call", interrupted)
            train(model, optimizer, [2])
        optimizer.zero_grad()
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    figures += train(model, optimizer, [2])
    assert_equal((figures, weights_of(model)), trained("llama", None))


@pytest.mark.memory
def test_dropping_a_model_gives_everything_back():
    def held():
        gc.collect()
        return status_bytes("Threads"), len(os.listdir("/proc/self/fd"))

    trained("llama", SMALL, 1)
    before = held()
    trained("llama", SMALL, 1)
    assert all(now <= then for now, then in zip(held(), before, strict=True))
