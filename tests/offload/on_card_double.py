"""Offloaded models on support/card_double.py, against ordinary ones on the same device."""

import copy
import gc

import card_double
import pytest
import torch
import transformers
from card_double import CARD
from command import ROOT
from offloading import MIB, assert_equal, assert_near, batch, load, optimizer_of, saved
from tensor_uses import IDS, READS, WRITES
from torch import nn

from overspill import BudgetError, UnsupportedError, UsageError
from overspill.torch import _bus, from_pretrained, gather, is_offloaded, offload, usage

TIGHT = {"memory": "6MiB", "gpu_memory": "512KiB", "threads": 1}
AMPLE = {"memory": "64MiB", "threads": 1}
LAYERS, LAYER_BYTES = 12, 128 * 128 * 4
RESERVED_BYTES = 5 * LAYER_BYTES


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def on_cpu(tensors):
    return {name: gather(each).cpu() for name, each in tensors if each is not None}


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Linear(128, 128, bias=False) for _ in range(LAYERS)])


def offloaded_stack(kept_layers, **options):
    gpu_memory = RESERVED_BYTES + kept_layers * LAYER_BYTES
    return offload(stack(), "8MiB", gpu_memory=gpu_memory, threads=1, **options).to("card")


def inputs(rows=2):
    return torch.randn(rows, 128, generator=torch.Generator().manual_seed(1)).to(CARD)


def uploaded_by(model, work):
    """All of the bytes, and those that were sent ahead."""
    before = usage(model)
    work()
    return [usage(model)[x] - before[x] for x in ("gpu_uploaded_bytes", "gpu_uploaded_ahead_bytes")]


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_training_is_pytorchs_and_the_budgets_change_no_bit(small_pieces, name):
    def trained(budget):
        model = load(name, budget, num_hidden_layers=1).to("card")
        model.tie_weights()  # PyTorch keeps ordinary ones tied only on devices that it knows
        optimizer = optimizer_of(model)
        for step in range(2):
            optimizer.zero_grad()
            for part in range(2 - step):
                model(**{k: v.to(CARD) for k, v in batch(part, 8).items()}).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=False)
            optimizer.step()
        assert all(each.device == each.grad.device == CARD for each in model.parameters())
        if budget:
            used = usage(model)
            assert used["peak_gpu_memory_bytes"] <= used["gpu_memory_budget_bytes"]
            assert used["peak_memory_bytes"] <= used["budget_bytes"]
        return on_cpu((name, each.grad) for name, each in model.named_parameters())

    assert_near(tight := trained(TIGHT), trained(None), 1e-3)
    assert_equal(tight, trained(AMPLE))


def test_a_device_map_generates_and_saves_as_transformers_does(folder):
    def logits(model):
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        with torch.inference_mode():
            return (
                model.generate(torch.tensor([[5, 9]]).to(model.device), **options).logits[-1].cpu()
            )

    plain = load("llama")
    model = load("llama", TIGHT | {"gpu_memory": "3MiB"}, device_map={"": "card"})
    assert model.device == CARD and model.lm_head.weight is model.model.embed_tokens.weight
    assert usage(model)["disk_read_bytes"] == usage(model)["gpu_uploaded_bytes"] == 0
    assert_equal(logits(model), logits(copy.deepcopy(plain).to(CARD)))
    model.save_pretrained(folder)
    assert_equal(type(plain).from_pretrained(folder).state_dict(), plain.state_dict())
    assert_equal(logits(model.cpu()), logits(plain))


def test_ops_and_writes_give_what_they_give_on_an_ordinary_tensor(small_pieces, monkeypatch):
    monkeypatch.setattr("tensor_uses.IDS", IDS.to(CARD))
    theirs = nn.Parameter(torch.randn(200, 160).to(CARD))
    ours = offload(nn.ParameterList([copy.deepcopy(theirs)]), **AMPLE)[0]
    with torch.no_grad():
        for name, read in READS.items():
            seen, wanted = read(ours), read(theirs)
            assert seen.device == wanted.device, name
            torch.testing.assert_close(gather(seen.cpu()), wanted.cpu(), rtol=1e-5, atol=1e-4)
        for write in WRITES:
            seen = []
            for weight in ours, theirs:
                torch.manual_seed(0)
                write(weight)
                seen.append((weight[:9] + 0).cpu())  # by a copy that the card has kept
            assert_equal([seen[0], gather(ours.cpu())], [seen[1], theirs.cpu()])
    assert is_offloaded(ours)


def test_spare_memory_keeps_weights_and_the_others_are_sent_ahead():
    for kept in 0, 5, LAYERS:
        model = offloaded_stack(kept).requires_grad_(False)
        passes = [uploaded_by(model, lambda model=model: model(inputs())) for _ in range(3)]
        assert passes[-1] == [(LAYERS - kept) * LAYER_BYTES] * 2


def test_the_backward_pass_is_sent_ahead_too():
    model = offloaded_stack(0)
    for _ in range(3):
        model.zero_grad()
        loss = model(inputs().requires_grad_()).sum()
        sent, ahead = uploaded_by(model, loss.backward)
    assert ahead == LAYERS * LAYER_BYTES
    assert sent <= 2 * LAYERS * LAYER_BYTES  # with a gradient for each norm


def test_a_model_that_has_gone_unused_gives_way():
    first = offloaded_stack(LAYERS).requires_grad_(False)
    second = offload(stack(), share=first).to(CARD).requires_grad_(False)
    first(inputs())
    passes = [uploaded_by(second, lambda: second(inputs()))[0] for _ in range(6)]
    assert passes[0] == LAYERS * LAYER_BYTES and passes[-1] == 0


@pytest.mark.parametrize(("kept", "count"), [(0, 768), (8, 256)])
def test_the_card_holds_no_more_than_its_budget_for_the_backward_pass(kept, count):
    """768 rows are larger than the whole budget."""
    plain, model, rows = stack().to(CARD), offloaded_stack(kept), inputs(count)
    plain(rows).sum().backward()
    gc.collect()
    before = torch.card.memory_allocated()
    loss = model(rows).sum()
    assert torch.card.memory_allocated() - before <= RESERVED_BYTES + kept * LAYER_BYTES
    loss.backward()
    assert_equal(*(on_cpu(enumerate(x.grad for x in m.parameters())) for m in (model, plain)))
    del model, loss
    gc.collect()
    assert torch.card.memory_allocated() == before


def test_weights_cross_in_16_bits():
    def crossing(model, given, autocast=False):
        card_double.uploaded_bytes.clear()
        with torch.autocast("card", enabled=autocast):
            return model(given).float().cpu(), set(card_double.uploaded_bytes)

    result, types = crossing(offloaded_stack(0), inputs(), autocast=True)
    assert types == {torch.bfloat16}
    assert_equal(result, crossing(stack().to(CARD), inputs(), autocast=True)[0])

    path, options = saved("llama", torch.bfloat16), {"dtype": torch.float32}
    model = from_pretrained(path, device_map="card", **AMPLE, **options)
    plain = transformers.AutoModelForCausalLM.from_pretrained(path, **options).to(CARD)
    result, types = crossing(model.model.layers[0].mlp, inputs())
    assert types == {torch.bfloat16}
    assert_equal(result, crossing(plain.model.layers[0].mlp, inputs())[0])
    assert max(card_double.pinned_bytes.values()) <= 64 * MIB // 8


def test_a_model_moves_with_its_gradients_and_its_optimizer():
    def run(model, away):
        optimizer = optimizer_of(model)
        for device in "cpu", away, "cpu":
            model.to(device)
            optimizer.step()
            model(inputs().to(device)).sum().backward()
        return on_cpu(model.named_parameters())

    assert_equal(run(offload(stack(), **AMPLE), CARD), run(stack(), "cpu"))


@pytest.mark.parametrize("left_out", ["hand_to_ops", "wait_on_host", "allocate", "finish_uploads"])
def test_the_double_notices_each_wait_that_is_left_out(monkeypatch, left_out):
    def check():
        model = offloaded_stack(0).requires_grad_(False)
        for layers in model, model, model[:3], model[::-1]:  # the last two are not as foreseen
            rows = layers(inputs())
        assert not card_double.strays
        assert_equal(rows.cpu(), stack()[::-1].to(CARD)(inputs()).cpu())

    gc.collect()
    card_double.strays.clear()
    check()
    if left_out == "allocate":
        monkeypatch.setattr(card_double.Stream, "wait_stream", lambda *_: None)
    else:
        monkeypatch.setattr(_bus.Bus, left_out, lambda *_: None)
    if left_out == "wait_on_host":  # the ring must be shorter than what is sent ahead
        monkeypatch.setattr("overspill.torch._ring._MOST_SLOT_BYTES", 4096)
    with pytest.raises(AssertionError):
        check()


def test_what_cannot_work_is_refused_by_name(monkeypatch):
    with pytest.raises(BudgetError, match="1MiB would do"):
        offloaded_stack(-1)
    with pytest.raises(UsageError, match=r"gpu.memory"):
        offload(stack(), gpu_memory="plenty")
    model = offloaded_stack(0)
    with pytest.raises(UsageError, match="cannot be 1GiB"):
        offload(stack(), gpu_memory="1GiB", share=model)
    with pytest.raises(UnsupportedError, match="has no memory"):
        model[0].weight.detach().__dlpack__()
    default = usage(offload(stack().to(CARD), **AMPLE))["gpu_memory_budget_bytes"]
    assert default == card_double.FREE_BYTES // 2
    monkeypatch.setattr(_bus, "DEVICE_TYPES", {"cuda"})
    with pytest.raises(UnsupportedError, match="CPU or a CUDA GPU"):
        offload(stack(), **AMPLE).to(CARD)


def test_the_runs_of_the_check_for_a_real_card(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench.support import offloaded_gpu

    budgets = {"memory": "5MiB", "gpu_memory": "448KiB", "threads": 1}
    plain, ample, tight = offloaded_gpu.train_all("card", 64, 2, "bfloat16", budgets)
    assert tight["figures"] == ample["figures"] == pytest.approx(plain["figures"], rel=1e-3)
    assert tight["held"] <= tight["gpu_memory_budget_bytes"]
    streamed = offloaded_gpu.stream("card", 128, 16, budgets)
    assert 0 < streamed["sent"] == streamed["ahead"] < 16 * 128 * 128 * 2
