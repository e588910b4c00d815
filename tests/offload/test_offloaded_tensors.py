"""An offloaded tensor against an ordinary one: ops, writes, and ways around the dispatcher."""

import copy
import ctypes
import io
import os
import pickle

import numpy as np
import programs
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from offloading import AMPLE, MIB, TIGHT, assert_equal, check_clipping_by_nan
from tensor_uses import READS, WRITES
from torch import nn

from overspill import BudgetError, UnsupportedError, UsageError
from overspill.torch import OffloadAdamW, gather, is_offloaded, offload, save_file, usage


def pair(*shape, budget=TIGHT):
    plain = nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(1)))
    return offload(nn.ParameterList([copy.deepcopy(plain)]), **budget)[0], plain


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cut", [False, True])
def test_ops_give_what_they_give_on_an_ordinary_tensor(request, mode, cut):
    if cut:
        request.getfixturevalue("small_pieces")
    ours, theirs = pair(200, 160)
    for name, read in READS.items():
        with mode():
            tolerance = {"rtol": 1e-5, "atol": 1e-4} if cut else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(gather(read(ours)), read(theirs), **tolerance, msg=name)


@pytest.mark.parametrize("cut", [False, True])
def test_a_write_changes_the_views_and_spares_the_copies(request, cut):
    if cut:
        request.getfixturevalue("small_pieces")
    both = pair(200, 160)
    for write in WRITES:
        seen = []
        for weight in both:
            torch.manual_seed(0)
            with torch.no_grad():
                others = [weight.detach()[1:], weight.clone(), weight.half(), copy.deepcopy(weight)]
                write(weight)
                seen.append(list(map(gather, [weight, *others])))
                others[1].add_(1)
                seen[-1].append(gather(weight))
        assert_equal(*seen)
    assert is_offloaded(both[0])


def test_what_looks_at_memory_sees_the_value(folder):
    ours, theirs = pair(50, 40)
    wanted = theirs.detach()
    assert ours.tolist() == wanted.tolist()
    assert np.array_equal(np.asarray(ours.detach()), wanted.numpy())
    with pytest.raises(ValueError, match="read-only"):
        ours.detach().numpy()[0] = 1
    assert f"{ours[0, 0]:.3f}" == f"{wanted[0, 0]:.3f}"
    assert "(50, 40)" in repr(ours)
    with pytest.raises(UnsupportedError, match="cannot be shared"):
        ours.share_memory_()
    with pytest.raises(UnsupportedError, match="assign to"):
        ours.detach().resize_(3)

    twin = pickle.loads(pickle.dumps(ours))
    assert type(twin) is nn.Parameter
    torch.save({"a": ours.detach(), "b": ours.detach()[5]}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded["b"].data_ptr() == loaded["a"][5].data_ptr()
    safetensors.torch.save_file({"a": ours.detach()}, folder / "theirs")
    save_file({"a": ours, "t": ours.t(), "n": torch.tensor(3)}, folder / "ours")
    save_file(few := {"none": wanted[0, :0:2], "one": wanted[:1, 3]}, folder / "few")
    assert_equal(safetensors.torch.load_file(folder / "few"), few)
    files = [safetensors.torch.load_file(folder / name) for name in ("theirs", "ours")]
    values = [twin.detach(), loaded["a"], files[0]["a"], files[1]["a"], files[1]["t"].t()]
    assert_equal([*values, torch.from_dlpack(ours.detach())], [wanted] * 6)

    before = copy.deepcopy(ours)
    ctypes.c_float.from_address(ours.data_ptr() + 4).value = 9  # as a custom kernel does
    assert (ours[0, 1].item(), before[0, 1].item()) == (9, wanted[0, 1].item())


def test_addresses_stay_good_under_pressure_and_cannot_take_the_budget():
    model = offload(nn.Sequential(*[nn.Linear(256, 256) for _ in range(24)]), **TIGHT)
    address, wanted = model[0].weight.data_ptr(), model[0].weight[0, 0].item()
    model(torch.ones(256))
    assert ctypes.c_float.from_address(address).value == wanted
    with pytest.raises(BudgetError, match="gives an ordinary copy"):
        [each.data_ptr() for each in model.state_dict().values()]
    model(torch.ones(256))


def test_a_budget_that_cannot_work_names_one_that_can(small_pieces):
    def run(memory):
        model = nn.Sequential(nn.Conv2d(64, 512, 5), nn.Flatten(), nn.Linear(512, 8000))
        offload(model, memory, threads=1)(torch.ones(1, 64, 5, 5)).sum().backward()
        assert usage(model)["peak_memory_bytes"] <= usage(model)["budget_bytes"] < 16 * MIB

    with pytest.raises(BudgetError, match=r"\d+MiB would do") as refusal:
        run("4MiB")
    run(str(refusal.value).split()[-3])


class Odd(nn.Module):
    """Uses its weights outside the modules that hold them, and in layouts of its own."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(4, 32, 3).to(memory_format=torch.channels_last)
        self.norm, self.recurrent = nn.BatchNorm2d(32), nn.LSTM(32, 32)
        self.attention = nn.MultiheadAttention(32, 4)
        self.out = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
        self.alias = nn.Parameter(self.attention.in_proj_weight.data[8:40])
        self.unused, self.empty = nn.Linear(3, 3), nn.Parameter(torch.ones(0))
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images):
        states = self.recurrent(self.norm(self.convolution(images)).flatten(2).permute(2, 0, 1))[0]
        states = self.attention(states, states, states)[0]
        return (self.out(states) @ self.alias * self.scale).square().mean()


@pytest.mark.parametrize("compiled", [False, True])
def test_any_module_trains_in_place_with_its_hooks_and_its_optimizer(compiled):
    def run(change):
        torch.manual_seed(0)
        model = Odd()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model.scale.register_hook(lambda gradient: gradient * 0)
        called = change(model)
        for _ in range(3):
            optimizer.zero_grad()
            called(torch.randn(2, 4, 6, 6)).backward()
            optimizer.step()
        assert model.scale.item() == 2
        return {name: gather(each) for name, each in model.state_dict().items()}

    def change(model):
        assert offload(model, **AMPLE) is model
        assert all(is_offloaded(each) for each in model.parameters() if each.numel())
        return torch.compile(model, backend="eager") if compiled else model

    assert_equal(run(change), run(lambda model: model))


def test_parameters_that_overlap_are_stepped_in_order_and_copied_apart():
    def run(change):
        whole = torch.linspace(-1, 1, 600)
        model = change(nn.ParameterList([whole[100:200], whole]))
        twin = copy.deepcopy(model)
        for each in model, twin:
            (each[0].sum() + each[1].square().sum()).backward()
            OffloadAdamW(each.parameters(), lr=0.1, weight_decay=0.5).step()
        return list(map(gather, [*model, *twin]))

    assert_equal(run(lambda model: offload(model, **TIGHT)), run(lambda model: model))


def test_a_gradient_that_is_clipped_by_nan_is_stepped_as_in_pytorch():
    check_clipping_by_nan(TIGHT)


@pytest.mark.parametrize("seed", range(int(os.environ.get("OVERSPILL_DRAWS", "12"))))
def test_a_drawn_script_does_what_it_does_in_plain_pytorch(seed):
    lines, fault = programs.run_script(seed)
    assert fault is None, "\n".join(lines)


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    model = offload(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), **AMPLE)
    loss = model(torch.ones(64, 64)).sum()
    with torch.no_grad():
        model[1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_wrong_use_is_refused_by_name():
    model = offload(nn.Linear(3, 3), **TIGHT)
    with pytest.raises(UsageError, match="cannot be 1GiB"):
        offload(model, "1GiB")
    with pytest.raises(UsageError, match="share="):
        offload(nn.Sequential(model, offload(nn.Linear(3, 3), **TIGHT)))
    with pytest.raises(UnsupportedError, match="meta device"):
        offload(nn.Linear(3, 3, device="meta"))
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([3]), model.weight)
    busy = nn.Linear(3, 3)
    output = busy(torch.ones(3))
    with pytest.raises(UsageError, match="drop earlier outputs"):
        offload(busy)
    output.sum().backward()
    if not (child := os.fork()):
        try:
            model(torch.ones(3))
        except UsageError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_kernel_gets_the_value_or_an_error_and_never_an_empty_storage():
    @torch.library.custom_op("overspill_tests::first", mutates_args=())
    def first(tensor: torch.Tensor) -> float:
        return ctypes.c_float.from_address(tensor.data_ptr()).value

    ours, theirs = pair(50, 40)
    assert first(ours.detach()[3]) == theirs[3, 0].item()
    with pytest.raises(RuntimeError, match="has no memory"):
        torch._C.TensorBase.data_ptr(ours)  # as C++ asks for it
    theirs.data = ours.data
    for use in torch.sum, torch.clone, lambda each: each[0] * 2, lambda each: each @ each.t():
        with pytest.raises(RuntimeError, match="has no memory"):
            use(theirs)
