"""A GGUF model among the files of a mock hub's repository."""

import os
from pathlib import Path

import gguf_models
import mock_hub
import models
import numpy as np
import pytest
import vocabularies
from command import json_lines
from gguf_files import letters, write

NAMES = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "UD-Q4_K_M/m-UD-Q4_K_M.gguf",
    "imatrix-Q6_K.gguf",
    "m-Q4_K_M-pure.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-q5_0-00001-of-00002.gguf",
    "m-q5_0-00002-of-00002.gguf",
    "m-q5_0.gguf",
    "m.Q2_K.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q8_0.gguf",
    "ple-m-Q8_0.gguf",
]
ROW = json_lines([{"text": "ab"}])


@pytest.fixture
def hub():
    files = {name: name.encode().ljust(100 + i) for i, name in enumerate(NAMES)}
    hub = mock_hub.Hub(files | {"config.json": b"{}"})
    yield hub
    hub.close()


@pytest.fixture
def environment(hub, tmp_path):
    return hub.environment(tmp_path / "home")


@pytest.fixture
def resolve(drive, environment):
    def resolve(name, status=0, **changes):
        done = drive("hub", name, "weights", status=status, env=environment | changes)
        return done.stderr if status else done.stdout.strip().split("/snapshots/")[1][41:]

    return resolve


def fetched(hub):
    return [name for name, _ in hub.downloads()]


@pytest.mark.parametrize(
    ("tag", "indices"),
    [
        (":Q4_K_M", [5]),
        ("@main:q4_k_m", [5]),
        (":Q4_K_M@refs/pr/1", [5]),
        (":UD-Q4_K_M", [2]),
        (":UD-Q4_K_XL", [6]),
        (":Q4_K_XL", [6]),
        (":bf16", [0, 1]),
        (":Q5_0", [9]),
        (":Q2_K", [10]),
        (":m-Q4_K_M-pure.gguf", [4]),
        (":m-BF16-00002-of-00002.gguf", [0, 1]),
    ],
)
def test_a_tag_fetches_its_files_alone_and_works_offline(hub, resolve, tag, indices):
    name = "owner/tiny" + tag
    assert resolve(name) == resolve(name) == resolve(name, HF_HUB_OFFLINE=1) == NAMES[indices[0]]
    assert fetched(hub) == [Path(NAMES[i]).name for i in indices]


@pytest.mark.parametrize("tag", ["", ":Q4_K", ":F16", ":Q8_0", ":Q6_K", ":K_M"])
def test_without_a_fitting_tag_the_models_are_listed(hub, resolve, tag):
    hub.lists_sizes = tag != ":Q4_K"
    said = resolve("owner/tiny" + tag, status=1)
    offered = dict(item.split(" (") for item in said.strip().split("one of: ")[1].split(", "))
    sizes = {"BF16": 201, "UD-Q4_K_M": 102, "pure": 104, "Q4_K_M": 105, "UD-Q4_K_XL": 106}
    sizes |= {NAMES[7]: 215, "q5_0": 109, "Q2_K": 110}
    assert offered == {tag: f"{size} B)" for tag, size in sizes.items()}
    assert not fetched(hub)


def test_two_models_with_one_tag_are_not_chosen_between(hub, resolve):
    hub.files = {"a-1B-Q8_0.gguf": b"1", "a-3B-Q8_0.gguf": b"333", "a-3B-F16.gguf": b"33"}
    assert resolve("owner/tiny:Q8_0", status=1).endswith("1B-Q8_0 (1 B), 3B-Q8_0 (3 B)\n")
    assert resolve("owner/tiny:3B-Q8_0") == "a-3B-Q8_0.gguf"


def test_a_lone_model_needs_no_tag_unless_the_original_is_there(hub, resolve):
    hub.files = {name: hub.files[name] for name in [*NAMES[:2], "mmproj-F16.gguf", "config.json"]}
    assert resolve("owner/tiny") == resolve("owner/tiny", HF_HUB_OFFLINE=1) == NAMES[0]
    hub.commit, hub.files["model.safetensors"] = "b" * 40, b"weights"
    assert resolve("owner/tiny:BF16") == NAMES[0]
    assert resolve("owner/tiny") == resolve("owner/tiny", HF_HUB_OFFLINE=1) == ""


def test_what_is_lacking_is_named(hub, resolve):
    resolve("owner/tiny:Q2_K")
    said = resolve("owner/tiny:Q4_K_M", status=1, HF_HUB_OFFLINE=1)
    assert "HF_HUB_OFFLINE is set" in said
    assert "Q2_K (110 B)" in said
    del hub.files[NAMES[1]]
    assert f"lacks the part {NAMES[1]}" in resolve("owner/tiny:BF16", status=1)


def test_the_cache_is_that_of_huggingface_hub(hub, resolve, environment):
    import huggingface_hub

    cache = {"cache_dir": environment["HF_HOME"] / "hub", "endpoint": hub.front.url}
    huggingface_hub.hf_hub_download("owner/tiny", NAMES[2], **cache)
    assert resolve("owner/tiny:UD-Q4_K_M", HF_HUB_OFFLINE=1) == NAMES[2]
    resolve("owner/tiny:BF16")
    path = huggingface_hub.hf_hub_download("owner/tiny", NAMES[1], local_files_only=True, **cache)
    assert Path(path).read_bytes() == hub.files[NAMES[1]]


@pytest.mark.parametrize("ranges", [True, False])
def test_tokenizing_fetches_only_the_headers(hub, overspill, environment, tmp_path, ranges):
    keys = letters(*(f"{i:0500}" for i in range(3000)))
    tensors = {name: np.zeros(5 << 20, np.float32) for name in "ab"}
    parts = write(tmp_path / "big-Q8_0.gguf", keys, tensors, split_max_tensors=1)
    hub.files, hub.ranges = {part.name: part.read_bytes() for part in parts}, ranges
    for changes in [{}, {}, {"HF_HUB_OFFLINE": 1}]:
        words = ["tokenize", "owner/tiny:Q8_0", "--input", "-"]
        assert overspill(*words, input=ROW, env=environment | changes).rows[0]["input_ids"] == [
            2,
            3,
        ]
    assert len(hub.downloads()) == 3
    kept = [Path(top, name) for top, _, names in os.walk(tmp_path / "home") for name in names]
    assert 1_500_000 < sum(path.stat().st_size for path in kept) < 1_600_000


def serve_large(hub, path, name, **how):
    gguf_models.write(models.load(gguf_models.folder(name)), path, **how)
    hub.files = {"m-F32.gguf": path.read_bytes() + bytes(33 << 20)}
    return path


@pytest.mark.parametrize("name", ["llama-llama3", "phi3-longrope", "gemma4_text"])
def test_the_weights_come_only_when_they_are_needed(hub, overspill, environment, tmp_path, name):
    """These keep some of their config in tensors."""
    local = serve_large(hub, tmp_path / "m.gguf", name)
    rows = json_lines([{"input_ids": list(range(3, 60))}])

    def evaluate(model, **flags):
        return overspill("eval", model, "--data", "-", input=rows, env=environment, **flags)

    evaluate("owner/tiny:F32", dry_run=True)
    assert hub.downloads() == [("m-F32.gguf", "bytes=0-1048575")]
    assert evaluate("owner/tiny:F32").rows[0]["loss"] == evaluate(local).rows[0]["loss"]


def test_what_cannot_run_is_refused_before_it_comes(hub, overspill, environment, tmp_path):
    serve_large(hub, tmp_path / "m.gguf", "llama", architecture="mamba")
    said = overspill("generate", "owner/tiny", prompt="a", env=environment, status=1).stderr
    assert "mamba" in said
    assert hub.downloads() == [("m-F32.gguf", "bytes=0-1048575")]


def test_what_needs_the_original_is_refused_before_it_comes(hub, overspill, environment, tmp_path):
    serve_large(hub, tmp_path / "m.gguf", "llama")
    flags = {"input": json_lines([{"input_ids": [3, 4]}]), "output_dir": tmp_path / "out"}
    done = overspill("train", "owner/tiny", "--data", "-", env=environment, status=1, **flags)
    assert "add --lora-rank" in done.stderr
    assert hub.downloads() == [("m-F32.gguf", "bytes=0-1048575")]


def test_a_draft_comes_from_the_hub_too(hub, overspill, environment):
    _, file = gguf_models.pair("llama")
    hub.files = {"m-F32.gguf": file.read_bytes()}
    flags = {"input": json_lines([{"input_ids": [3, 4]}]), "max_new_tokens": 4, "env": environment}
    alone = overspill("generate", file, "--input", "-", **flags)
    assert (
        overspill("generate", file, "--input", "-", draft="owner/tiny:F32", **flags).rows
        == alone.rows
    )
    assert fetched(hub) == ["m-F32.gguf"]


def test_a_tokenizer_comes_from_the_hub_too(hub, overspill, environment, tmp_path):
    (model,) = write(tmp_path / "model.gguf", letters())
    (other,) = write(tmp_path / "other.gguf", letters(eos_token_id=0))
    reference = vocabularies.byte_tokenizer()
    hub.files = {
        "m-Q8_0.gguf": other.read_bytes(),
        "model.safetensors": b"weights",
        "tokenizer.json": reference.to_str().encode(),
        "tokenizer_config.json": b'{"eos_token": "#"}',
    }
    for name, ids in [("owner/tiny:Q8_0", [2, 0]), ("owner/tiny", reference.encode("ab#").ids)]:
        done = overspill(
            "tokenize", model, "--input", "-", input=ROW, tokenizer=name, env=environment
        )
        assert done.rows[0]["input_ids"] == ids
    assert "model.safetensors" not in fetched(hub)
