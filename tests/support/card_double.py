"""A second PyTorch device, "card", that stands in for a GPU. A process cannot undo importing this.

Its tensors lie in RAM and the CPU's kernels compute on them, but an op that mixes devices is
refused, and autograd gives it a thread of its own. New memory holds NaN. A copy on a side stream
happens only when something waits for it, so a missing wait gives a wrong result.
"""

import collections
import contextlib
import itertools
import threading
import weakref

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

from overspill.torch import _bus

aten, _CPU = torch.ops.aten, torch._C.DispatchKey.CPU
FREE_BYTES = 1 << 30
_serials = itertools.count(1)
live_bytes = {}  # of each allocation, by its serial number
pinned_bytes = {}  # by address
strays = []  # copies that landed in memory that was freed
uploaded_bytes = collections.Counter()  # on side streams, by type


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, stream.done + len(stream.queue)

    def synchronize(self):
        while self.stream.done < self.position:
            self.stream.queue.popleft()()
            self.stream.done += 1


class Stream:
    """The one for ops runs them at once, so waiting for it only moves `sees`."""

    def __init__(self, device=None):
        self.queue, self.done = collections.deque(), 0
        self.sees = 0  # ops may still be writing to the allocations after this one

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        event.synchronize()

    def wait_stream(self, other):
        self.wait_event(other.record_event())
        self.sees = next(_serials)


class _Current(threading.local):
    stream = ops = Stream()


_current = _Current()


class _Runtime(backend_registration._DummyBackendModule):
    """In the place of `torch.cuda`."""

    Stream = Stream

    def current_stream(self, device=None):
        return _current.stream

    @contextlib.contextmanager
    def stream(self, stream):
        before, _current.stream = _current.stream, stream
        yield
        _current.stream = before

    def synchronize(self, device=None):
        pass

    def mem_get_info(self, device=None):
        return FREE_BYTES, FREE_BYTES

    def memory_allocated(self, device=None):
        return sum(list(live_bytes.values()))

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("card", _Runtime())
CARD = torch.device("card", 0)
torch.set_autocast_dtype("card", torch.bfloat16)


def _place(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _is_on_card(value):
    return isinstance(value, torch.Tensor) and value.device.type == "card"


def _lay_over(tensor, in_ram):
    ram = in_ram.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(ram.data_ptr(), CARD, ram.nbytes())
    memory.ram, memory.serial = ram, next(_serials)
    live_bytes[memory.serial] = ram.nbytes()
    weakref.finalize(memory, live_bytes.pop, memory.serial)
    return aten.set_.source_Storage_storage_offset._op_dk(_CPU, tensor, memory, *_place(in_ram))


def _to_card(value):
    if not isinstance(value, torch.Tensor):
        return value
    return _lay_over(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def _to_ram(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_on_card(value):
        return value
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().ram, *_place(value))


def _copy(source, to, non_blocking):
    from_ram, to_ram, stream = _to_ram(source), _to_ram(to), _current.stream
    if stream is _current.ops:
        to_ram.copy_(from_ram)
        return to
    assert non_blocking and source.dtype == to.dtype
    assert source.untyped_storage().data_ptr() in pinned_bytes
    uploaded_bytes[source.dtype] += source.nbytes
    serial, sees = to.untyped_storage().serial, stream.sees

    def cross():
        if serial not in live_bytes:
            strays.append(serial)
        elif serial < sees:
            with torch.inference_mode():
                to_ram.copy_(from_ram)

    stream.queue.append(cross)
    return to


def _run(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if op.is_view or name == "set_":
        if op is aten.set_.source_Storage:
            op, args = aten.set_.source_Storage_storage_offset, (*args, 0, _length(*args), [1])
        return op._op_dk(_CPU, *args, **kwargs)
    if name == "_copy_from":
        return _copy(*(*args, False)[:3])
    given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if not name.startswith(("index", "_index")) and any(x.is_cpu and x.dim() for x in given):
        raise RuntimeError(f"{op} is given tensors on the CPU and on the card")
    in_ram = {id(each): _to_ram(each) for each in given}
    args, kwargs = tree_map(lambda each: in_ram.get(id(each), _to_ram(each)), (args, kwargs))
    if name == "histc":  # CUDA's takes integers
        args = args[0].float(), *args[1:]
    results = op(*args, **kwargs)
    if name in ("empty", "empty_strided"):
        results.untyped_storage().fill_(0xFF)
    written = {id(in_ram[id(each)]): each for each in given}

    def back(result):
        if (tensor := written.get(id(result))) is None:
            return _to_card(result)
        return tensor if _place(tensor) == _place(result) else _lay_over(tensor, result)

    return tree_map(back, results)


def _length(tensor, memory):
    return [memory.nbytes() // tensor.itemsize]


def _autocast_linear(*operands):
    with torch.autocast("card", enabled=False):
        return aten.linear.default(
            *(each if each is None else each.bfloat16() for each in operands)
        )


def _pinned(count):
    memory = torch.empty(count, dtype=torch.uint8)
    pinned_bytes[memory.data_ptr()] = count
    return memory


_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_run, "PrivateUse1")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_aten.impl("linear", _autocast_linear, "AutocastPrivateUse1")
torch.Tensor.record_stream = lambda self, stream: None  # it takes only PyTorch's own streams
_bus.DEVICE_TYPES.add("card")
_bus.pinned = _pinned
