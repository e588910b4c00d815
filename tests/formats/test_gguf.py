"""GGUF's container against the gguf package, and the ways to name such a file."""

import os
import struct

import gguf
import gguf_models
import models
import numpy as np
import pytest
from command import json_lines, run
from gguf import GGMLQuantizationType as Type
from gguf_files import F32, LIST, TEXT, U8, U32, letters, listed, pair, raw, tensor, word, write

RUN = """F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4
F64 I8 I16 I32 I64""".split()  # noqa: SIM905
ROW = json_lines([{"text": "ab"}])


def blocks(name, *rows):
    width, size = gguf.GGML_QUANT_SIZES[Type[name]]
    return np.zeros((*rows, 256 // width * size), np.uint8), Type[name]


def tensors_in(drive, path):
    lines = [line.split("\t") for line in drive("list", path).stdout.splitlines()]
    return {(name, kind.upper(), *rest[:-1]) for name, kind, *rest in lines}


def expected_in(*paths):
    def describe(each, path):
        sizes = [len(each.shape), int(np.prod(each.shape[1:])), each.shape[0]]
        return (each.name, each.tensor_type.name, *map(str, [*sizes, path, each.data_offset]))

    return {describe(each, path) for path in paths for each in gguf.GGUFReader(path).tensors}


def ids_of(overspill, model, **flags):
    return overspill("tokenize", model, "--input", "-", input=ROW, **flags).rows[0]["input_ids"]


def refusal(overspill, model, **flags):
    return overspill("tokenize", model, "--input", "-", input=ROW, status=1, **flags).stderr


# ---- One file


@pytest.mark.parametrize(("version", "alignment"), [(3, None), (2, 8), (3, 4096)])
def test_tensors_are_found_where_the_package_finds_them(drive, tmp_path, version, alignment):
    tensors = {
        name: blocks(name, *[(), (3,), (2, 3), (2, 1, 3)][i % 4]) for i, name in enumerate(RUN)
    }
    keys = letters(*map(str, range(30_000))) | {"a.text": "x" * 3_000_000, "a.list": [0.5] * 2000}
    (path,) = write(tmp_path / "m.gguf", keys, tensors, alignment)
    with path.open("r+b") as file:
        file.write(b"GGUF" + struct.pack("<I", version))
    found = tensors_in(drive, path)
    path.write_bytes(path.read_bytes()[:-1].rstrip(b"\0"))
    assert "is truncated" in drive("list", path, status=1).stderr
    write(path, {"a.text": "x"}, tensors, alignment)  # the package's reader is slow on long lists
    assert tensors_in(drive, path) == expected_in(path)
    assert {row[:-1] for row in found} == {row[:-1] for row in expected_in(path)}


def test_other_types_are_refused_by_name_once_weights_are_needed(overspill, drive, tmp_path):
    for name in sorted({kind.name for kind in Type} - set(RUN)):
        (path,) = write(tmp_path / "m.gguf", letters(), {"w": blocks(name, 2)})
        said = drive("list", path, status=1).stderr
        assert f"w is stored as {name}," in said
        assert "download the model's Q" in said
    assert ids_of(overspill, path) == [2, 3]


def test_a_file_cut_anywhere_is_truncated(drive, tmp_path):
    (path,) = write(tmp_path / "m.gguf", letters(), {"w": np.ones(8, np.float32)})
    whole = path.read_bytes()
    for size in [*range(0, len(whole), 29), len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert "is truncated" in drive("list", path, status=1).stderr


ONE, HUGE = struct.pack("<I", 1), 2**63
DAMAGE = {
    "not a GGUF file": b"GGML" + bytes(40),
    "a web page": b"<!doctype html>" + bytes(40),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "big-endian": raw(version=3 << 24),
    "version 1,": raw(version=1),
    "version 4,": raw(version=4),
    "more than 100000 tensors": raw(counts=(HUGE, 0)),
    "keys, of at most 16384": raw(counts=(0, HUGE)),
    "a key has": raw([struct.pack("<Q", HUGE)]),
    "a key is empty": raw([pair("", U32, ONE)]),
    "the key a twice": raw([pair("a", U32, ONE)] * 2),
    "a has the unknown type 13": raw([pair("a", 13, ONE)]),
    "a header of more than 128 MiB": raw([pair("a", TEXT, struct.pack("<Q", 2**64 - 1))]),
    "items, of at most 4194304": raw([listed("a", F32, 2**62)]),
    "a list of lists": raw([listed("a", LIST, 1)]),
    "more than 8 MiB of memory": raw([listed(str(i), U8, 1024, bytes(1024)) for i in range(70)]),
    "a power of two": raw([pair("general.alignment", U32, struct.pack("<I", 24))]),
    "general.alignment is 0": raw([pair("general.alignment", U32, bytes(4))]),
    "split.count is": raw([pair("split.count", TEXT, word("2"))]),
    "a tensor's name has": raw([], [struct.pack("<Q", HUGE)]),
    "w has 5 dimensions": raw([], [tensor("w", [1] * 5)]),
    f"w has a dimension of {HUGE}": raw([], [tensor("w", [HUGE])]),
    f"w has a dimension of {2**32}": raw([], [tensor("w", [2**32, 2**32])]),
    "not whole Q4_K blocks": raw([], [tensor("w", [32], Type.Q4_K)]),
    "stored as ggml type 999": raw([], [tensor("w", [1], 999)]),
    f"cannot lie at the offset {HUGE}": raw([], [tensor("w", [1], offset=HUGE)]),
    "cannot lie at the offset 4": raw([], [tensor("w", [1], offset=4)]),
    "is truncated": raw([], [tensor("w", [1], offset=2**40)]),
    "w and v overlap": raw([], [tensor("v", [1], offset=32), tensor("w", [9])]),
    "the tensor w twice": raw([], [tensor("w", [1]), tensor("w", [1], offset=32)]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(drive, tmp_path, message):
    path = tmp_path / "m.gguf"
    path.write_bytes(DAMAGE[message])
    said = drive("list", path, status=1).stderr
    assert message in said
    assert str(path) in said


def test_reading_leaves_nothing_in_the_page_cache(overspill):
    (path,) = write(overspill.cache / "cached.gguf", letters(*(f"{i:0500}" for i in range(8000))))
    with path.open() as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert ids_of(overspill, path) == [2, 3]
    assert int(run("fincore", "-nbo", "RES", path)) <= 4096


# ---- Sets


def write_set(path, names="abcde", keys=(), **options):
    tensors = {name: np.ones((2, 8), np.float32) for name in names}
    return write(path, keys or letters(), tensors, split_max_tensors=2, **options)


@pytest.mark.parametrize("bare_first", [False, True])
def test_a_set_is_named_by_any_part(overspill, drive, tmp_path, bare_first):
    parts = write_set(tmp_path / "m.gguf", small_first_shard=bare_first)
    assert len(parts) == 3 + bare_first
    for part in parts:
        assert tensors_in(drive, part) == expected_in(*parts)
    assert ids_of(overspill, parts[-1]) == ids_of(overspill, tmp_path) == [2, 3]


def test_missing_and_foreign_parts_are_named(drive, tmp_path):
    def said(names, part=1, **options):
        first, second, _ = write_set(tmp_path / "m.gguf")
        write_set(tmp_path / "other.gguf", names, **options)[part].rename(second)
        return drive("list", first, status=1).stderr

    assert "part of another model: one of 6 tensors, not 5" in said("abcdef")
    assert "should be part 2 of 3, but says that it is part 3 of 3" in said("abcde", 2)
    assert "says that it is part 2 of 4" in said("abcdefg")
    assert "both have a, so they are not of one set" in said("xyazw")
    first, second, third = write_set(tmp_path / "m.gguf")
    second.unlink()
    assert f"{second} is missing; download all 3 parts" in drive("list", third, status=1).stderr
    renamed = first.rename(tmp_path / "whole.gguf")
    assert "ends in -00001-of-00003.gguf" in drive("list", renamed, status=1).stderr


def test_a_set_whose_parts_hide_their_alignment_is_refused(drive, tmp_path):
    for part in write_set(tmp_path / "m.gguf", alignment=4096):
        assert "another general.alignment" in drive("list", part, status=1).stderr


# ---- Names


def test_a_file_is_known_by_its_name_or_its_start(overspill, tmp_path):
    (path,) = write(tmp_path / "M Q4:0.GGUF", letters())
    assert ids_of(overspill, path) == [2, 3]
    assert ids_of(overspill, path.rename(tmp_path / "sha256-0a")) == [2, 3]
    assert "owner/typo.gguf is missing" in refusal(overspill, "owner/typo.gguf")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("m.Q8_0.gguf.part1of2", "join all pieces with `cat`"),
        ("m.Q8_0.gguf-split-a", "join all pieces with `cat`"),
        ("m.gguf.part", "an unfinished download"),
        ("m.gguf.crdownload", "an unfinished download"),
    ],
)
def test_a_piece_of_a_file_is_called_so(overspill, tmp_path, name, cause):
    (path,) = write(tmp_path / name, letters())
    os.truncate(path, 100)
    assert cause in refusal(overspill, path)
    assert cause in refusal(overspill, tmp_path)


def test_a_folder_stands_for_its_one_model(overspill, tmp_path):
    write(tmp_path / "m-Q8_0.gguf", letters())
    for name in ["mmproj-F16.gguf", "m.imatrix.gguf", "._m-Q8_0.gguf", "config.json", "README.md"]:
        (tmp_path / name).write_text("{}")
    assert ids_of(overspill, tmp_path) == [2, 3]
    parts = write_set(tmp_path / "Q4_0/m-Q4_0.gguf", keys=letters(eos_token_id=0))
    sizes = [sum(part.stat().st_size for part in parts), (tmp_path / "m-Q8_0.gguf").stat().st_size]
    said = refusal(overspill, tmp_path)
    assert f"Q4_0 ({sizes[0] / 1024:.3g} KiB), Q8_0 ({sizes[1]} B)" in said
    assert ids_of(overspill, f"{tmp_path}:q4_0") == [2, 0]


def test_no_part_is_written_to(overspill, tmp_path):
    parts = write_set(tmp_path / "set/m.gguf")
    (other,) = write(tmp_path / "other.gguf", letters())
    (tmp_path / "link").symlink_to(parts[2])
    before = [part.read_bytes() for part in parts]
    for model, flags in [(parts[0], {}), (tmp_path / "set", {}), (other, {"tokenizer": parts[1]})]:
        for output in [parts[0], tmp_path / "link"]:
            words = ["tokenize", model, "--input", "-"]
            said = overspill(*words, input=ROW, output=output, status=2, **flags).stderr
            assert "which is only read" in said
    assert [part.read_bytes() for part in parts] == before


def test_a_job_does_not_go_on_with_another_file(overspill, tmp_path):
    def change(tensors):
        values, kind = tensors["blk.1.ffn_up.weight"]
        tensors["blk.1.ffn_up.weight"] = -values, kind

    model, path = models.load(gguf_models.folder("llama")), tmp_path / "m.gguf"
    (tmp_path / "rows").write_text(json_lines([{"input_ids": [3, 4, 5]}] * 2))
    train = ["train", path, "--data", tmp_path / "rows", "--output-dir", tmp_path / "run"]
    train += ["--lora-rank=2", "--max-steps=2", "--save-steps=1", "--resume"]
    generate = ["generate", path, "--input", tmp_path / "rows", "--output", tmp_path / "out"]
    generate += ["--max-new-tokens=2", "--resume"]
    for edit, status in [(None, 0), (None, 0), (change, 1)]:
        gguf_models.write(model, path, edit=edit)
        for words in (train, generate):
            said = overspill(*words, status=None)
            assert bool(said.returncode) == status, said.stderr
            assert not status or "model" in said.stderr
