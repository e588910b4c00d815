"""Weight files and exports, against safetensors, torch.save and transformers."""

import fcntl
import json
import math
import os
import random
import shutil
import zipfile

import chats
import models
import peft
import pytest
import safetensors.torch
import torch
import transformers

pytestmark = pytest.mark.quick

TYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float64: "F64",
    torch.int64: "I64",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.bool: "BOOL",
}
LEGACY = {"_use_new_zipfile_serialization": False}
SINGLE, INDEX, BIN = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def assert_indexes(drive, path, tensors):
    lines = [line.split("\t") for line in drive("list", path).stdout.splitlines()]
    assert sorted(line[0] for line in lines) == sorted(tensors)
    for name, kind, dimensions, rows, columns, file, offset, strided in lines:
        tensor = tensors[name].detach()
        assert (kind, int(dimensions)) == (TYPES[tensor.dtype], tensor.dim())
        assert int(rows) == math.prod(tensor.shape[:-1])
        assert int(columns) == math.prod(tensor.shape[-1:])
        assert int(strided) == (not tensor.is_contiguous())
        if tensor.is_contiguous() and tensor.numel():
            expected = tensor.flatten().view(torch.uint8).numpy().tobytes()
            with open(file, "rb") as stream:
                stream.seek(int(offset))
                assert stream.read(len(expected)) == expected, name


def plain_tensors():
    torch.manual_seed(0)
    tensors = {f"model.{name}": (9 * torch.rand(5, 7)).to(kind) for kind, name in TYPES.items()}
    odd = {"scalar": torch.tensor(3.0), "empty": torch.ones(0, 3), "é 4d": torch.rand(1, 2, 3, 4)}
    return tensors | odd


def viewing_tensors():
    state = torch.nn.Linear(300, 301).state_dict()  # an OrderedDict with _metadata
    whole = state["weight"]
    views = {"tied": whole, "rows": whole[250:], "turned": whole.T, "columns": whole[:, :2]}
    state.update(plain_tensors() | views | {"parameter": torch.nn.Parameter(torch.rand(3))})
    return state


def test_indexes_safetensors(drive, folder):
    safetensors.torch.save_file(plain_tensors(), folder / SINGLE)
    assert_indexes(drive, folder, plain_tensors())


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("container", [{}, LEGACY], ids=["zip", "legacy"])
def test_indexes_torch_files(drive, folder, container, protocol):
    tensors = viewing_tensors()
    torch.save(tensors, folder / BIN, pickle_protocol=protocol, **container)
    assert_indexes(drive, folder, tensors)
    assert "turned is not contiguous" in drive("find", folder, "turned", 300, 301, status=1).stderr


def repack(path, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name in sorted(members, reverse=True):
            archive.writestr(name, members[name])


def test_indexes_zip64(drive, folder, monkeypatch):
    tensors = viewing_tensors()
    torch.save(tensors, folder / BIN)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)  # as if nearly everything lay past 4 GiB
    repack(folder / BIN)
    assert_indexes(drive, folder, tensors)
    repack(folder / BIN, zipfile.ZIP_DEFLATED)
    assert "is compressed" in drive("list", folder, status=1).stderr


def test_never_runs_pickled_code(drive, folder):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save({"weight": torch.ones(1), "other": Call()}, folder / BIN)
    assert "asks to run posix.mkdir" in drive("list", folder, status=1).stderr
    assert not (folder / "ran").exists()


def test_takes_only_listed_shards_of_a_linked_snapshot(drive, tmp_path):
    source = models.folder("llama", layout="sharded")
    for file in source.iterdir():
        (tmp_path / file.name).symlink_to(file)
    for stray in ("consolidated.safetensors", "model-00009-of-00009.safetensors", BIN):
        (tmp_path / stray).write_text("not weights")
    assert_indexes(drive, tmp_path, models.load(source).state_dict())


def test_one_safetensors_file_wins_over_a_bin(drive, folder):
    safetensors.torch.save_file(plain_tensors(), folder / SINGLE)
    torch.save({"other": torch.ones(1)}, folder / BIN)
    assert_indexes(drive, folder, plain_tensors())
    (folder / f"{BIN}.index.json").write_text(json.dumps({"weight_map": {"other": BIN}}))
    assert_indexes(drive, folder, plain_tensors())


def test_indexes_bin_shards(drive, folder):
    tensors = plain_tensors()
    shards = {name: f"pytorch_model-{i % 2 + 1}-of-2.bin" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save(
            {name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard
        )
    index = "\ufeff" + json.dumps({"weight_map": shards}, indent=1).replace("\n", "\r\n")
    (folder / f"{BIN}.index.json").write_bytes(index.encode())
    assert_indexes(drive, folder, tensors)


@pytest.mark.parametrize(
    ("stored", "asked", "found"),
    [
        (["wte.weight"], "transformer.wte.weight", "wte.weight"),
        (["decoder.a"], "model.decoder.a", "decoder.a"),
        (["module._orig_mod.model.a"], "model.a", "module._orig_mod.model.a"),
        (["language_model.model.a", "vision_tower.a"], "model.a", "language_model.model.a"),
        (["a", "model.a", "module.a"], "model.a", "model.a"),
        (["a", "module.a"], "model.a", "model.a could be"),
        (["layers.11.a", "ba"], "a", "has no tensor a"),
    ],
)
def test_finds_names_behind_wrappers(drive, folder, stored, asked, found):
    safetensors.torch.save_file({name: torch.ones(2, 3) for name in stored}, folder / SINGLE)
    result = drive("find", folder, asked, 2, 3, status=0 if found in stored else 1)
    assert result.stdout.startswith(found + "\t") or found in result.stderr


def test_names_a_wrong_shape_or_type(drive, folder):
    safetensors.torch.save_file(plain_tensors(), folder / SINGLE)
    message = drive("find", folder, "F32", 7, 5, status=1).stderr
    assert f"{SINGLE}: the shape of model.F32 is [5, 7], but the model needs [7, 5]" in message
    assert "stored as I64" in drive("find", folder, "I64", 5, 7, status=1).stderr


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({SINGLE: "version https://git-lfs.github.com/spec/v1\n"}, "Git LFS pointer"),
        ({SINGLE: "<!DOCTYPE html>"}, "not a safetensors file"),
        ({SINGLE: ""}, "truncated"),
        ({BIN: "<!DOCTYPE html><html><head></head>"}, "not a file from torch.save"),
        ({INDEX: '{"weight_map": {"a": "one.safetensors"}}'}, "one.safetensors is missing"),
        ({INDEX: '{"weight_map": {"a": "../one.safetensors"}}'}, "not a file of its folder"),
        ({INDEX: "{}"}, "no weight_map"),
        ({"model-00001-of-00002.safetensors": ""}, f"{INDEX} is missing"),
        ({"model.fp16.safetensors": ""}, "rename it"),
        ({"tf_model.h5": ""}, "TensorFlow"),
        ({"tiny.onnx": "", "config.json": None}, "ONNX"),
        ({"adapter_config.json": "{}", "config.json": None}, "--adapter"),
        ({SINGLE: "", "config.json": None}, "no config.json"),
        ({"config.json": '{\n"a": 1,\n}'}, "config.json: line 3"),
    ],
)
def test_names_what_is_wrong_with_a_folder(drive, folder, files, cause):
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    assert cause in drive("list", folder, status=1).stderr


def test_tells_no_weights_from_a_dangling_link(drive, folder):
    assert drive("list", folder).stdout == ""
    assert "has no weights" in drive("find", folder, "a", 1, status=1).stderr
    (folder / SINGLE).symlink_to("../blobs/gone")
    assert "dangling link" in drive("list", folder, status=1).stderr


@pytest.fixture(params=["safetensors", "zip", "legacy"])
def small_file(request, folder):
    tensors = {"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)}
    if request.param == "safetensors":
        safetensors.torch.save_file(tensors, folder / SINGLE)
        return folder / SINGLE
    torch.save(tensors, folder / BIN, **(LEGACY if request.param == "legacy" else {}))
    return folder / BIN


def test_names_a_truncated_file(drive, small_file):
    whole = small_file.read_bytes()
    for length in (5, 40, len(whole) // 2, len(whole) - 1):
        small_file.write_bytes(whole[:length])
        assert f"{small_file} is truncated" in drive("list", small_file, status=1).stderr


def test_a_damaged_file_is_named_or_stays_in_bounds(drive, small_file):
    whole, generator = small_file.read_bytes(), random.Random(1)
    sizes = {name: kind.itemsize for kind, name in TYPES.items()}
    for _ in range(40):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] = generator.randrange(256)
        small_file.write_bytes(damaged)
        process = drive.start("list", small_file)
        output, message = (pipe.buffer.read() for pipe in (process.stdout, process.stderr))
        process.communicate()
        assert process.returncode == 0 or message.startswith(bytes(small_file)), message
        for line in output.split(b"\n")[:-1]:
            kind, _, rows, columns, _, offset, strided = line.split(b"\t")[-7:]
            size = int(rows) * int(columns) * sizes.get(kind.decode(), 0)
            assert int(strided) or int(offset) + size <= len(whole)


def assert_same_logits(one, other):
    ids = torch.tensor([[5, 9, 100, 7]])
    assert torch.equal(one(ids).logits, other(ids).logits)


def test_transformers_loads_each_export_over_the_last(drive, tmp_path):
    source = models.copy(models.folder("llama", "bf16"), tmp_path / "source", dtype="float32")
    (source / "chat_template.jinja").write_text("{{ messages }}")
    out = tmp_path / "out"
    (out / "checkpoint-5").mkdir(parents=True)
    (out / ".export" / "new").mkdir(parents=True)
    for stale in ("tokenizer.json", ".export/new/model-00001-of-00099.safetensors"):
        (out / stale).write_text("from an earlier run")
    for shard_bytes in (30_000, 60_000, 0):
        drive("export", source, out, shard_bytes)
        assert_same_logits(models.load(out), models.load(source))
        assert transformers.AutoConfig.from_pretrained(out).dtype == torch.bfloat16
        weights = {SINGLE}
        if shard_bytes:
            weights = set(json.loads((out / INDEX).read_text())["weight_map"].values())
            assert all((out / name).stat().st_size <= shard_bytes + 4096 for name in weights)
            weights.add(INDEX)
        others = {"config.json", "generation_config.json", "chat_template.jinja", "checkpoint-5"}
        assert set(os.listdir(out)) == weights | others


def test_an_export_has_the_template_for_tools_only_if_its_source_does(drive, tmp_path):
    source, out = models.copy(models.folder("llama"), tmp_path / "source"), tmp_path / "out"
    tokenizer = chats.write_tokenizer(source)
    for templates in ({"default": "D", "tool_use": "T"}, {"default": "D", "tool_use": "U"}, "D"):
        shutil.rmtree(source / "additional_chat_templates", ignore_errors=True)
        tokenizer.chat_template = templates
        tokenizer.save_pretrained(source)
        drive("export", source, out, 0)
        assert transformers.AutoTokenizer.from_pretrained(out).chat_template == templates


def test_peft_loads_an_exported_adapter(drive, tmp_path):
    base, source, out = models.folder("llama"), tmp_path / "source", tmp_path / "out"
    tuned = peft.get_peft_model(models.load(base), peft.LoraConfig(init_lora_weights=False))
    tuned.save_pretrained(source)
    config = (source / "adapter_config.json").read_text()
    (source / "adapter_model.safetensors").rename(source / SINGLE)
    shutil.copy(base / "config.json", source)
    drive("export", source, out, 100, config)
    assert_same_logits(peft.PeftModel.from_pretrained(models.load(base), out), tuned)
    assert "it holds an adapter" in drive("export", base, out, 0, status=1).stderr


def test_refuses_to_export_over_the_source_or_another_run(drive, tmp_path):
    source = models.copy(models.folder("llama"), tmp_path / "source")
    (tmp_path / "alias").symlink_to(source)
    assert "own folder" in drive("export", source, tmp_path / "alias", 0, status=1).stderr
    lock = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    assert "another run" in drive("export", source, tmp_path, 0, status=1).stderr
    os.close(lock)
