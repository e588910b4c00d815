"""Drawn PyTorch scripts, run line by line with and without a budget.

`python programs.py SEED` prints a seed's script, or the fewest of its lines that show its fault.
With `--seconds`, it goes on to later seeds for so much CPU time.

Everything must have plain PyTorch's bits, types and strides, and what PyTorch refuses must be
refused. A line that ends in `# rounds NAMES` may differ in those by rounding, but not between two
budgets; the plain side then takes our values, so that later lines are compared exactly. Reading a
tensor does the work that was put off for it, so all others are compared only at a `# check`.
"""

import argparse
import copy
import itertools
import math
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import torch.nn.functional as F
from command import BUILD
from torch import nn
from torch.utils.checkpoint import checkpoint

from overspill import BudgetError
from overspill.torch import (
    OffloadAdamW,
    _fetching,
    _gradients,
    _loading,
    gather,
    load_mapped,
    offload,
    save_file,
    usage,
)

LINES = 60
TIGHT, AMPLE = "4MiB", "256MiB"
NAMES = [f"t{i}" for i in range(8)]
FLOATS = ["torch.float32"] * 3 + ["torch.bfloat16", "torch.float16", "torch.float64"]
TYPES = [*FLOATS, "torch.int32", "torch.int64", "torch.bool", "torch.complex64"]
SIZES = [1, 2, 3, 7, 32, 33, 64, 100, 129, 200, 256]

# ---- What a script can call


def noise(shape, seed, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    if dtype.is_complex:
        return torch.complex(values, values.cos())
    return values > 0 if dtype == torch.bool else (values * 3).to(dtype)


def ids(shape, seed, end, start=0):
    return torch.randint(start, end, shape, generator=torch.Generator().manual_seed(seed))


class Net(nn.Module):
    def __init__(self, words, width, tied):
        super().__init__()
        self.table = nn.Embedding(words, width, padding_idx=1)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)
        self.norm, self.mix = nn.LayerNorm(width), nn.Conv1d(width, width, 2)
        self.square = nn.Parameter(torch.randn(width, width) / width)
        self.experts = nn.Parameter(torch.randn(4, width, width) / width)
        self.head, self.added = nn.Linear(width, words), nn.Sequential()
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens, parts):
        x = self.table(tokens)
        for part in parts:
            x = x + getattr(self, "by_" + part)(x)
        return F.cross_entropy(self.head(self.norm(self.added(x))).flatten(0, 1), tokens.flatten())

    def by_mlp(self, x):
        return self.down(F.gelu(self.up(x)))

    def by_recomputing(self, x):
        return checkpoint(self.by_mlp, x, use_reentrant=False)

    def by_convolution(self, x):
        return self.mix(F.pad(x.mT, (1, 0))).mT

    def by_product(self, x):
        return (x @ self.square).tanh()

    def by_halves(self, x):
        gate, value = self.up.weight.chunk(2)
        return F.linear(x, gate).sigmoid() * F.linear(x, value, self.norm.bias)

    def by_derived_weight(self, x):
        return F.linear(x, self.square.t() * self.norm.weight + self.experts[1])

    def by_all_experts(self, x):
        return torch.bmm(x.flatten(0, 1).expand(4, -1, -1), self.experts).mean(0).view_as(x)

    def by_chosen_experts(self, x):
        return x @ self.experts[torch.tensor([3, 0])]

    def by_positions(self, x):
        return self.table.weight[2 : 2 + x.shape[1]]


PARTS = [name.removeprefix("by_") for name in vars(Net) if name.startswith("by_")]


class Side(dict):
    """The names of one run of a script. Without `memory`, it is plain PyTorch."""

    def __init__(self, memory, folder):
        self.memory, self.folder, self.files = memory, folder, itertools.count()
        self.anchor = nn.Linear(1, 1)
        if memory:
            offload(self.anchor, memory, offload_dir=folder, threads=1)
        shared = torch, F, nn, copy, Net, noise, ids, OffloadAdamW, gather
        own = self.place, self.held, self.through_safetensors, self.through_pickle
        super().__init__({each.__name__: each for each in (*shared, *own)}, F=F, nn=nn)
        self["own_budget"] = {} if memory else {"memory": AMPLE, "offload_dir": folder}

    def place(self, module):
        return offload(module, share=self.anchor) if self.memory else module

    def held(self, tensor):
        return self.place(nn.ParameterList([nn.Parameter(tensor, False)]))[0].detach()

    def _new_path(self, suffix):
        return self.folder / f"{self.memory}-{next(self.files)}.{suffix}"

    def through_safetensors(self, tensors):
        """Ours stay in the file, as a model's weights do."""
        if not self.memory:
            return {k: v.clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
        save_file(tensors, path := self._new_path("safetensors"))
        assert safetensors.torch.load_file(path).keys() == tensors.keys()
        return _loading.read_weights(self.anchor, [path])

    def through_pickle(self, value):
        torch.save(value, path := self._new_path("pt"))
        return load_mapped(path)

    def tensors(self, name):
        """Those that a name stands for, by their own names."""
        if name in ("weights", "gradients"):
            named = self["m"].named_parameters(remove_duplicate=False) if "m" in self else ()
            found = {k: each if name == "weights" else each.grad for k, each in named}
        elif name == "state":
            state = self["o"].state if "o" in self else {}
            if isinstance(self.get("o"), OffloadAdamW):
                state = self["o"].state_dict()["state"]
            found = {(i, k): v for i, each in enumerate(state.values()) for k, v in each.items()}
        elif name == "twin":
            found = self["twin"].state_dict() if "twin" in self else {}
        else:
            found = {"": self.get(name)}
        return {f"{name} {k}": each for k, each in found.items() if torch.is_tensor(each)}


# ---- Running and comparing


def layout(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.dtype, tensor.shape, [step for size, step in steps if size > 1 and tensor.numel()]


def assert_same(ours, theirs, name):
    if not torch.equal(ours, theirs):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, msg=name.__add__)


def norm_of(tensor):
    return float(tensor.to(torch.promote_types(tensor.dtype, torch.float64)).norm())


class Run:
    def __init__(self, budgets, folder):
        self.plain, *self.ours = (Side(memory, folder) for memory in (None, *budgets))
        self.lines = []

    def do(self, line):
        """Returns whether PyTorch took it."""
        self.lines.append(line)
        code, refusal = compile(line, "<script>", "exec"), None
        for side in self.plain, *self.ours:
            torch.default_generator.manual_seed(len(line))
            try:
                exec(code, side)
            except BudgetError:
                raise
            except (RuntimeError, IndexError, TypeError, ValueError) as error:
                if side is not self.plain and refusal is None:
                    raise
                refusal = refusal or str(error)
            else:
                assert refusal is None, f"PyTorch refuses it: {refusal}"
        verb, *names = line.partition("  # ")[2].split() or [""]
        if verb == "check":
            self.compare([*NAMES, "weights", "gradients", "state", "twin"])
        elif refusal is None:
            share = {"rounds": 1e-4, "rounds16": 0.1}.get(verb, 0)
            self.compare(names, share)
        return refusal is None

    def compare(self, names, share=0):
        wanted, *found = (
            {k: v for name in names for k, v in side.tensors(name).items()}
            for side in (self.plain, *self.ours)
        )
        assert all(each.keys() == wanted.keys() for each in found), "other tensors exist"
        whole = math.hypot(*(norm_of(each.detach()) for each in wanted.values())) if share else 0
        taken = {}
        for name, theirs in wanted.items():
            for each in found:
                assert layout(each[name]) == layout(theirs), (
                    f"{name}: {layout(each[name])}, not {layout(theirs)}"
                )
            first, *others = (gather(each[name]) for each in found)
            for other in others:
                assert_same(other, first, f"{name}, between budgets: ")
            if not share or not (first.is_floating_point() or first.is_complex()):
                assert_same(first, theirs.detach(), f"{name}: ")
                continue
            if whole < 1e4 or (whole < 1e15 and share < 0.1):  # or else a part may overflow
                size = norm_of(theirs.detach()) + whole / 10 + 1e-2
                assert norm_of(first - theirs.detach()) <= share * size, f"{name} is far off"
            taken[name] = first
        for name, value in taken.items():
            wanted[name].data.copy_(value)


# ---- Drawing


class Author:
    """Each `draw_` method gives the next line, for the tensors that the plain side has by then."""

    def __init__(self, rng, run, cut):
        self.rng, self.pick, self.run, self.cut = rng, rng.choice, run, cut

    def value(self, expression):
        return eval(expression, self.run.plain)

    def seed(self):
        return self.rng.randrange(1000)

    def rounds(self, names, *types, always=False):
        coarse = any(dtype.itemsize < 4 for dtype in types)
        return f"  # {'rounds' + '16' * coarse if self.cut or always else 'same'} {names}"

    def parameter(self):
        name = self.pick([name for name, _ in self.value("m").named_parameters()])
        return f"m.get_parameter('{name}')" if "added" in name else f"m.{name}"

    def source(self):
        if self.rng.random() < 0.6:
            return self.pick([name for name in NAMES if name in self.run.plain])
        name = self.parameter()
        ours = eval(name, self.run.ours[0])
        # A gradient that the script has assigned moves into the budget, and leaves its views.
        if self.rng.random() < 0.5 and _gradients.is_kept_for(ours, ours.grad):
            return name + ".grad"
        return name + self.pick([".data", ".detach()"])

    def bounds(self, size):
        start = self.pick([0, self.rng.randint(0, size // 2)])
        stop = self.pick([size, self.rng.randint(start, size)])
        return f"{start}:{stop}{self.pick(['', '', '', ':2', ':5'])}"

    def view(self, name):
        of, pick = self.value(name), self.pick
        if not of.dim() or not of.numel():
            return name + pick(["[None]", ".reshape(-1)", ""])
        dim, order = self.rng.randrange(of.dim()), self.rng.sample(range(of.dim()), of.dim())
        views = [
            f"[{', '.join(map(self.bounds, of.shape))}]",
            f"[{self.bounds(len(of))}]",
            f".select({dim}, {self.rng.randrange(-of.shape[dim], of.shape[dim])})",
            f".permute({order})",
            f".transpose(0, {dim})",
            f".chunk({pick([2, 3])}, {dim})[-1]",
            f".unsqueeze({dim})",
            pick([".squeeze()", ".reshape(-1)", ".contiguous()", ".data", ".flatten().unbind()[0]"])
            if of.numel() < 300
            else pick([".squeeze()", ".reshape(-1)", ".contiguous()", ".data"]),
            f".detach().transpose_(0, {dim})",
        ]
        if of.dim() > 1:
            views.append(pick([".diagonal()", ".mT"]))
        if of.shape[dim] % 2 == 0:
            views.append(f".unflatten({dim}, (2, -1))")
        if of.numel() < 20000:
            views.append(f".expand({[2, *of.shape]})")
        if of.dtype == torch.float32:
            views.append(".view(torch.int32)")
        if of.is_complex():
            views += [".real", ".imag", ".conj().clone()"]  # ours is a copy already
        return name + pick(views)

    def tensor(self):
        name = self.source()
        for _ in range(self.pick([0, 0, 1, 1, 2])):
            name = self.view(name)
        return name

    def fresh(self, shape, dtype):
        order = list(range(len(shape)))
        if self.rng.random() < 0.3:
            self.rng.shuffle(order)
        text = f"noise({[shape[i] for i in order]}, {self.seed()}, {dtype})"
        text = f"held({text})" if self.rng.random() < 0.6 else text
        back = [order.index(i) for i in range(len(shape))]
        return text if order == sorted(order) else f"{text}.permute({back})"

    def operand(self, shape, dtype, broadcast=True):
        """It shares no memory with another tensor, since PyTorch does not define such writes."""
        shape = list(shape)
        if broadcast and self.rng.random() < 0.3:
            shape = [self.pick([1, size]) for size in shape[self.rng.randint(0, len(shape)) :]]
        name, count = self.source(), math.prod(shape)
        if self.rng.random() < 0.5 and self.value(name).numel() >= count:
            return f"{name}.reshape(-1)[:{count}].view({shape}).to({dtype}, copy=True)"
        return self.fresh(shape, dtype)

    def draw_new(self, name=None):
        shape = [self.pick(SIZES[self.pick([0, 6, 6]) :]) for _ in range(2)]
        shape = self.pick([shape, shape, [math.prod(shape)], [4, 40, shape[1]], [3, 5, 33, 40]])
        text = f"held(noise({shape}, {self.seed()}, {self.pick(TYPES)}))"
        return f"{name or self.pick(NAMES)} = {text}"

    def draw_pressure(self):
        return "for _ in range(9): ballast = *ballast[-8:], held(torch.ones(70000))"

    def draw_view(self):
        return f"{self.pick(NAMES)} = {self.view(self.tensor())}"

    def draw_copy(self):
        name, dtype = self.tensor(), self.pick(FLOATS)
        copies = [
            f"{name}.clone()",
            f"{name}.clone(memory_format=torch.contiguous_format)",
            f"{name}.to({dtype})",
            f"{name}.to({dtype}).to({self.pick(FLOATS)})",
            f"{name}.to({self.pick(['torch.bool', 'torch.complex64'])})",
            f"copy.deepcopy({name})",
            f"torch.zeros_like({name})",
            f"torch.full_like({name}, 2, dtype={dtype})",
            f"through_safetensors({{'a': {name}}})['a']",
            f"through_pickle([{name}])[0]",
        ]
        if self.value(name).dim() == 4:
            copies += [f"{name}.contiguous(memory_format=torch.channels_last)"] * 4
        return f"{self.pick(NAMES)} = {self.pick(copies)}"

    def draw_read(self):
        name, to, pick = self.tensor(), self.pick(NAMES), self.pick
        of = self.value(name)
        other = self.operand(of.shape, pick([of.dtype, of.dtype, pick(TYPES)]))
        alike, mask = self.operand(of.shape, of.dtype, False), self.fresh(of.shape, torch.bool)
        exact = [
            f"{name}.{pick(['add', 'sub', 'gt', 'eq'])}({other})",
            f"{other} + {name}",
            f"torch.where({mask}, {name}, {pick([other, 2])})",
            f"torch.maximum({name}, {other})",
            f"{name}.{pick(['neg', 'isnan', 'max', 'min', 'any', 'all', 'count_nonzero'])}()",
            f"{name}.clamp(min={pick([other, 0])})",
            f"{name}.masked_fill({mask}, 1)",
            f"{name}[{mask}]",
            f"torch.tensor({name}.equal({pick([alike, name + '.clone()'])}))",
            f"torch.tensor({name}.flatten()[:9].tolist())",
            f"torch.tensor(list({name}.flatten()[:3]))",
        ]
        rounded = [f"{name} * {other}", f"{name}.abs().sum()", f"{name}.tanh()"]
        rounded.append(f"{name}.norm({pick(['', 1, 'torch.inf'])})")
        if of.dim() and of.numel():
            dim, rows = self.rng.randrange(-of.dim(), of.dim()), len(of)
            beyond = self.rng.random() < 0.1
            exact += [
                f"{name}[ids({pick([[5], [1, 1], [2, 3], []])}, 1, {rows + beyond}, {-rows})]",
                f"{name}.index_select({dim}, ids([4], 2, {of.shape[dim] + beyond}))",
                f"{name}.{pick(['amax', 'flip', 'argmax'])}({dim})",
            ]
            rounded.append(f"{name}.abs().mean({dim})")
            if of.numel() < 40000:
                exact += [f"torch.{pick(['cat', 'stack'])}([{name}, {alike}], {dim})"] * 2
        if of.dim() in (2, 3) and of.is_floating_point():
            size = pick(SIZES[:6])
            left = self.operand([*of.shape[:-2], size, of.shape[-2]], of.dtype, False)
            right = self.operand([*of.shape[:-2], of.shape[-1], size], of.dtype, False)
            rounded += [f"{left} @ {name}", f"{name} @ {right}"]
            if of.dim() == 2:
                bias = self.operand([len(of)], of.dtype, False)
                rounded += [f"F.linear({right}.t(), {name}, {bias})"]
                rounded += [f"torch.addmm({bias}[:, None], {name}, {right}, beta={pick([1, 2])})"]
        mode = pick(["", "", "with torch.no_grad(): "])
        if (text := pick(exact + rounded)) in exact:
            return f"{mode}{to} = {text}"
        narrowest = torch.float16 if "float16" in text else of.dtype
        return f"{mode}{to} = {text}" + self.rounds(to, narrowest, always=True)

    def draw_write(self):
        name, pick = self.tensor(), self.pick
        if 0 in layout(of := self.value(name))[2]:
            return f"{name}.zero_()"
        other, mask = self.operand(of.shape, of.dtype), self.fresh(of.shape, torch.bool)
        writes = [
            f"{name}.copy_({self.operand(of.shape, pick([of.dtype, 'torch.bool']))})",
            f"{name}.copy_({self.operand(of.shape, pick(FLOATS))}.nan_to_num(0).clamp(-9, 9))",
            f"{name}.{pick(['add_', 'sub_', 'clamp_min_'])}({other})",
            f"{name}.mul_({pick([0.5, 0.3, -1, 'torch.tensor(0.7)'])})",
            f"{name}.add_({name})",
            f"{name}.{pick(['zero_()', 'fill_(1)', 'neg_()', 'clamp_(-1, 1)'])}",
            f"{name}.masked_fill_({mask}, 0)",
            f"{name}[{mask}] = 1",
            f"torch.add({self.operand(of.shape, of.dtype, False)}, {other}, out={name})",
            f"torch.neg({name}.clone(), out={name})",
            f"torch._foreach_add_([{name}], [{other}])",
            f"torch._foreach_copy_([{name}], [{other}])",
            f"torch._foreach_mul_([{name}], {pick([2, [2], 'torch.tensor(2)'])})",
        ]
        if of.is_complex():  # its products depend on where a kernel's vectors end
            writes = [each for each in writes if "mul_" not in each]
        if of.dim() and of.numel():
            row = self.operand(of.shape[1:], of.dtype)
            writes += [f"{name}[ids([3], 3, {len(of)})] = {row}", f"{name}[-1] = {row}"]
            rows = self.operand([2, *of.shape[1:]], of.dtype, False)
            writes.append(f"{name}.index_add_(0, ids([2], 4, {len(of)}), {rows})")
        if of.dim() > 1:
            writes.append(f"{name}.tril_()")
        if of.dim() == 2 and of.is_floating_point():  # each sum has one term, and so is exact
            turn = f"torch.eye({of.shape[1]}, dtype={of.dtype}).roll(1, 0)"
            writes.append(f"torch.mm({name}.clone(), {turn}, out={name})")
        if of.untyped_storage().nbytes() < 20000:  # all of that stays in RAM
            writes.append(f"torch.from_dlpack({name}).fill_(1)")
        if not self.cut:  # pieces draw other numbers
            writes.append(f"{name}.{pick(['normal_', 'uniform_'])}()")
        return pick(writes)

    def draw_pass(self):
        model, pick = self.value("m"), self.pick
        tokens = f"ids([2, {pick([1, 5, 24])}], {self.seed()}, {model.table.num_embeddings})"
        call = f"m({tokens}, {self.rng.sample(PARTS, self.rng.randint(0, 3))})"
        dtype = model.square.dtype
        if dtype == torch.float32 and self.rng.random() < 0.2:
            call, dtype = f"torch.autocast('cpu')(lambda: {call})()", torch.bfloat16
        if self.rng.random() < 0.25:
            mode = pick(["no_grad", "inference_mode"])
            return f"with torch.{mode}(): loss = {call}\nloss = loss.clone()" + self.rounds(
                "loss", dtype
            )
        backward = pick(["loss.backward()"] * 3 + ["loss.backward(retain_graph=True); " * 2 + "0"])
        line = f"loss = {call}; {backward}; loss = loss.detach()"
        return line + self.rounds("loss gradients", dtype)

    def draw_gradient(self):
        """Of a tensor that is no parameter."""
        name, to = self.tensor(), self.pick(NAMES)
        if not (of := self.value(name)).is_floating_point() or not of.numel() or of.dim() < 2:
            return self.draw_new(to)
        inputs = f"noise([3, {of.shape[-1]}], {self.seed()}, {of.dtype})"
        uses = [f"{inputs} @ w.mT", "w * w", "w.tanh()[1:]", "torch.cat([w, w[:1]])", "w.float()"]
        if of.dim() == 2:
            uses += [f"F.linear({inputs}, w)", f"F.embedding(ids([2, 3], 5, {len(of)}), w)"] * 2
        use = f"({self.pick(uses)}).square().sum()"
        line = f"w = {name}.detach().requires_grad_(); {use}.backward(); {to} = w.grad"
        return line + self.rounds(to, of.dtype, always=True)

    def draw_clipping(self):
        gradients = "[p.grad for p in m.parameters() if p.grad is not None]"
        lines = [
            f"norm = nn.utils.get_total_norm({gradients}, foreach={self.pick([None, False])})"
            + self.rounds("norm", self.value("m").square.dtype),
            f"nn.utils.clip_grads_with_norm_(m.parameters(), {self.pick([0.1, 9])}, norm)",
            "nn.utils.clip_grad_value_(m.parameters(), 0.01)",
        ]
        if not self.cut:
            lines.append("norm = nn.utils.clip_grad_norm_(m.parameters(), 0.1)  # same norm")
        return self.pick(lines)

    def draw_optimizer(self):
        kinds = [
            "torch.optim.AdamW(m.parameters(), eps=1e-3, foreach=False)",
            "torch.optim.AdamW(m.parameters(), eps=1e-3, foreach=True)",
            "torch.optim.SGD(m.parameters(), 0.01, momentum=0.9)",
            "torch.optim.SGD(m.parameters(), 0.01, momentum=0.9, nesterov=True, foreach=True)",
        ]
        if self.value("m").square.dtype != torch.float64:
            kinds += ["OffloadAdamW(m.parameters(), 0.01, threads=1, **own_budget)"] * 6
        return f"o = {self.pick(kinds)}"

    def draw_step(self):
        dtype = self.value("m").square.dtype
        if not isinstance(self.value("o"), OffloadAdamW):
            return "o.step()" + self.rounds("weights state gradients", dtype)
        # It would scale a 16-bit gradient in fp32, unless something has read that.
        read = "[p.grad is None or gather(p.grad) for p in m.parameters()]; "
        return read * (dtype != torch.float32) + "o.step()"

    def draw_edit(self):
        name, pick = self.parameter(), self.pick
        of, width = self.value(name), self.value("m").square.shape[0]
        value = self.operand(of.shape, of.dtype, False)
        return pick(
            [
                f"o.zero_grad({pick([True, False])})",
                f"m.zero_grad({pick([True, False])})",
                f"{name}.requires_grad_({pick([True, False])})",
                f"{name}.data = {value}.clamp(-1, 1) / 8",
                f"{name}.data = {name}.data.clone()",
                f"{name}.grad = {pick([value + '.clamp(-1, 1)', name + '.detach().clone()'])}",
                "m.head.weight = m.table.weight",
                "m.square.data = m.experts.data[2]",
                f"m.added.append(nn.Linear({width}, {width}, dtype={of.dtype}))\nplace(m)",
                f"m.to({pick(FLOATS)}); o = torch.optim.SGD(m.parameters(), 0.01)",
            ]
        )

    def draw_saving(self):
        through = self.pick(["through_pickle", "through_safetensors", "copy.deepcopy", "dict"])
        return self.pick(
            [
                f"saved = {through}(m.state_dict())",
                "m.load_state_dict(saved, strict=False)",
                "m.load_state_dict(through_safetensors(saved), strict=False, assign=True)\n"
                "m.to(m.square.dtype); place(m); o = torch.optim.SGD(m.parameters(), 0.01)",
                "o.load_state_dict(through_pickle(o.state_dict()))",
                "twin = copy.deepcopy(m)",
                "m, twin = twin, m; o = torch.optim.SGD(m.parameters(), 0.01)",
            ]
        )

    def script(self):
        pick = self.pick
        yield f"m = place(Net({pick([50, 300, 700])}, {pick([32, 64, 96])}, {pick([True, False])}))"
        yield "saved, twin, norm, ballast = m.state_dict(), copy.deepcopy(m), torch.tensor(1.0), ()"
        yield self.draw_optimizer()
        yield from map(self.draw_new, NAMES[:3])
        draws = [getattr(self, name) for name in dir(self) if name.startswith("draw_")]
        draws += [self.draw_pass, self.draw_step, self.draw_write, self.draw_read]
        weights = [pick([0.2, 1, 3]) for _ in draws]  # so that each script has its own habits
        for draw in self.rng.choices(draws, weights, k=LINES):
            yield draw()
            if self.rng.random() < 0.03:
                yield "pass  # check"
        yield "pass  # check"


def run_script(seed, lines=None):
    """Returns the lines that it has run, and its fault or None."""
    rng = random.Random(seed)
    piece_bytes = rng.choice([_fetching.PIECE_BYTES, 48 << 10, 20 << 10])
    cut = piece_bytes != _fetching.PIECE_BYTES
    with (
        tempfile.TemporaryDirectory(prefix="programs-", dir=BUILD) as folder,
        mock.patch.object(_fetching, "PIECE_BYTES", piece_bytes),
        warnings.catch_warnings(action="ignore"),
    ):
        run, fault = Run(rng.choice([[TIGHT], [TIGHT], [TIGHT, AMPLE]]), Path(folder)), None
        try:
            for line in lines or Author(rng, run, cut).script():
                run.do(line)
            used = usage(run.ours[0].anchor)
            assert used["peak_memory_bytes"] <= used["budget_bytes"]
        except Exception as error:
            fault = error
        return run.lines, fault


def shortened(seed, lines, fault):
    for count in 16, 4, 1:
        for end in range(len(lines) - 1, count, -count):
            fewer = lines[: end - count] + lines[end:]
            ran, other = run_script(seed, fewer)
            if ran == fewer and repr(other)[:30] == repr(fault)[:30]:
                lines = fewer
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--seconds", type=float, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # on more, PyTorch's own sums do not repeat bit for bit
    for seed in itertools.count(arguments.seed):
        print("seed", seed, flush=True)  # before a crash
        lines, fault = run_script(seed)
        if fault:
            traceback.print_exception(fault)
            sys.exit("\n".join([*shortened(seed, lines, fault), f"seed {seed} has this fault"]))
        if time.process_time() >= arguments.seconds:
            break
    if not arguments.seconds:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
