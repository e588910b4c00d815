"""What overspill.torch reads, damaged at random: it loads, or is refused and changes nothing."""

import copy
import json
import random
import zipfile

import pytest
import torch
from offloading import TIGHT, assert_equal, weights_of
from seeds import damaged
from torch import nn

import overspill.torch as deepspeed
from overspill import InputError, OverspillError
from overspill.torch import OffloadAdamW, _loading, _resuming, load_mapped, offload

CONFIG = {
    "train_batch_size": 2,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "betas": [0.8, 0.9], "eps": 1e-6}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}},
    "fp16": {"enabled": True, "initial_scale_power": 4},
    "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}},
}
ODD_VALUES = [None, True, -1, 0.5, 2**70, float("nan"), "", "1", b"\0", [], [[]], {}, {(): 1}, len]
ODD_VALUES += [torch.ones(()), torch.ones(2), torch.ones(4, 4).to_sparse(), torch.ones(4).cfloat()]


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1, bias=False))


def engine_for(config):
    return deepspeed.initialize(model=small_model(), config=config, **TIGHT)[0]


def step(engine):
    engine.backward(engine(torch.ones(2, 4, dtype=engine.module[0].bias.dtype)).sum())
    engine.step()


def tensors_of(optimizer):
    return optimizer.state_dict()["state"]


def damaged_copies(path, count):
    """Puts each in the file's place."""
    sound, rng = path.read_bytes(), random.Random(0)
    ruined = [b"", sound[:-1], sound[: len(sound) // 2], b"[]", sound[::-1]]
    for contents in ruined + [damaged(sound, rng) for _ in range(count)]:
        path.unlink()  # it may still be mapped
        yield path.write_bytes(contents)


def edited_copies(value):
    """With one part of a tree of dicts and lists left out, or replaced by an odd value."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        inner = edited_copies(value[key]) if isinstance(value[key], dict | list) else ()
        for other in *ODD_VALUES, *inner:
            (edited := copy.copy(value))[key] = other
            yield edited
        del (edited := copy.copy(value))[key]
        yield edited


@pytest.mark.parametrize("name", ["latest", "a/module.safetensors", "a/engine.pt", "a/client_0.pt"])
def test_a_checkpoint(folder, name):
    def state():
        counts = engine.global_steps, engine.get_lr(), engine.loss_scale
        return weights_of(engine.module), tensors_of(engine.optimizer), counts

    step(engine := engine_for(CONFIG))
    engine.save_checkpoint(folder, "a", {"epoch": 3})
    saved, refusals = state(), 0
    step(engine)
    engine.save_checkpoint(folder, "b", save_latest=False)
    before = state()
    for _ in damaged_copies(folder / name, 60):
        try:
            path, client_state = engine.load_checkpoint(folder)
        except InputError:
            path, refusals = None, refusals + 1
        if path is None:
            assert_equal(state(), before)
        else:  # the elements of tensors have no checksum
            assert state()[2] == saved[2] and client_state == {"epoch": 3}
            engine.load_checkpoint(folder, "b")
    assert refusals


def test_a_file_of_another_kind_in_a_checkpoint(folder):
    (engine := engine_for(CONFIG)).save_checkpoint(folder, "a")
    for other in [1], {"version": 1}:
        torch.save(other, folder / "a/engine.pt")
        with pytest.raises(InputError, match=r"engine\.pt"):
            engine.load_checkpoint(folder)


def test_a_changed_number_in_a_pickle_is_noticed(folder):
    torch.save({"step": 0x3333}, path := folder / "saved.pt")
    path.write_bytes(path.read_bytes().replace(b"M33", b"M34"))
    assert torch.load(path) == {"step": 0x3433}
    with pytest.raises(InputError, match=r"saved\.pt is damaged"):
        load_mapped(path)


def test_a_pickle_that_was_saved_without_checksums_loads(folder):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"step": 3}, path := folder / "saved.pt")
    assert zipfile.ZipFile(path).testzip() and load_mapped(path) == {"step": 3}


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors.index.json"])
def test_the_weights_that_a_trainer_resumes_from(folder, name):
    model, refusals = offload(small_model(), **TIGHT), 0
    if name.endswith(".bin"):
        torch.save(model.state_dict(), folder / name)
    else:
        deepspeed.save_file(model.state_dict(), folder / "1.safetensors")
        index = {"weight_map": dict.fromkeys(model.state_dict(), "1.safetensors")}
        (folder / name).write_text(json.dumps(index))
    for _ in damaged_copies(folder / name, 100):
        try:
            found = _loading.read_weights(model, _resuming.weight_files(folder))
            assert [each.tolist() for each in found.values()]
        except OverspillError:
            refusals += 1
    assert refusals > 5


def test_an_optimizers_state_dict():
    def run():
        model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = offload(small_model()[0].bfloat16(), **TIGHT)
    optimizer, refusals = OffloadAdamW(model.parameters()), 0
    run()
    earlier = optimizer.state_dict()
    run()
    before = optimizer.state_dict()
    for edited in edited_copies(earlier):
        try:
            optimizer.load_state_dict(edited)
        except OverspillError:
            refusals += 1
            assert_equal(tensors_of(optimizer), before["state"])
            assert optimizer.state_dict()["param_groups"] == before["param_groups"]
        else:
            run()
            optimizer.load_state_dict(before)
    assert refusals > 100


def test_a_configuration(folder):
    (path := folder / "config.json").write_text(json.dumps(CONFIG))
    refusals = 0
    for each in *edited_copies(CONFIG), *ODD_VALUES:
        refusals += not starts_or_is_refused(each)
    for _ in damaged_copies(path, 60):
        refusals += not starts_or_is_refused(path)
    assert refusals > 100


def starts_or_is_refused(config):
    try:
        step(engine := engine_for(config))
        return isinstance(engine.config, dict)
    except OverspillError:
        return False


def test_a_value_that_json_lacks_is_not_dropped():
    with pytest.raises(InputError, match="gradient_clipping"):
        engine_for(CONFIG | {"gradient_clipping": len})
