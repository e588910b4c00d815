"""Downloads from a mock hub, into a cache that is shared with huggingface_hub."""

import hashlib
import json
import random
from pathlib import Path

import filelock
import huggingface_hub
import mock_hub
import pytest

SINGLE = "model.safetensors"
WEIGHTS = random.Random(0).randbytes(3_000_000)
ETAG = hashlib.sha256(WEIGHTS).hexdigest()
SMALL = {"config.json": b'{"a": 1}', "tokenizer.json": b"{}"}
UNNEEDED = {"README.md": b"#", "pytorch_model.bin": b"old", "tiny.gguf": b"GGUF"}


@pytest.fixture
def hub():
    hub = mock_hub.Hub(SMALL | UNNEEDED | {SINGLE: WEIGHTS})
    yield hub
    hub.close()


@pytest.fixture
def environment(hub, tmp_path):
    unset = dict.fromkeys(["HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"])
    return unset | {"HF_ENDPOINT": hub.front.url, "HF_HOME": tmp_path, "no_proxy": "127.0.0.1"}


@pytest.fixture
def resolve(drive, environment):
    def run(*words, status=0, **changes):
        words = words or ("owner/tiny", "weights")
        return drive("hub", *words, status=status, env=environment | changes)

    return run


def contents(result):
    return {file.name: file.read_bytes() for file in Path(result.stdout.strip()).iterdir()}


def test_fetches_only_what_is_needed_and_only_once(hub, resolve):
    assert contents(resolve("owner/tiny", "config")) == SMALL
    assert contents(resolve()) == contents(resolve()) == SMALL | {SINGLE: WEIGHTS}
    assert sorted(name for name, _ in hub.downloads()) == sorted([*SMALL, SINGLE])


def test_fetches_bin_shards_and_adapters(hub, resolve):
    shards = {"pytorch_model-1.bin": b"one", "pytorch_model-2.bin": b"two"}
    index = json.dumps({"weight_map": dict(zip("abc", [*shards, *shards], strict=False))})
    model = SMALL | shards | {"pytorch_model.bin.index.json": index.encode()}
    hub.files = model | {"training_args.bin": b""}
    assert contents(resolve("tiny@refs/pr/1", "weights")) == model
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"low rank"}
    assert contents(resolve("owner/tiny", "adapter")) == hub.files


def test_fetches_the_template_for_tools(hub, resolve):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files[name] = b"{{ tools }}"
    assert (
        Path(resolve("owner/tiny", "config").stdout.strip()) / name
    ).read_text() == "{{ tools }}"


def test_huggingface_hub_finds_our_files(resolve, tmp_path):
    folder = Path(resolve().stdout.strip())
    theirs = huggingface_hub.hf_hub_download(
        "owner/tiny", SINGLE, cache_dir=tmp_path / "hub", local_files_only=True
    )
    assert Path(theirs) == folder / SINGLE
    scan = huggingface_hub.scan_cache_dir(tmp_path / "hub")
    assert not scan.warnings
    assert [repo.nb_files for repo in scan.repos] == [3]


def test_we_find_the_files_of_huggingface_hub(hub, resolve, tmp_path):
    cache = tmp_path / "elsewhere"
    for name in (*SMALL, SINGLE):
        huggingface_hub.hf_hub_download(
            "owner/tiny", name, cache_dir=cache, endpoint=hub.front.url, token=False
        )
    hub.requests.clear()
    assert contents(resolve(HF_HUB_CACHE=cache, HF_HUB_OFFLINE="1"))[SINGLE] == WEIGHTS
    assert not hub.requests
    hub.commit, hub.files["config.json"] = "b" * 40, b'{"a": 2}'
    assert contents(resolve(HF_HUB_CACHE=cache))["config.json"] == b'{"a": 2}'
    assert hub.downloads() == [("config.json", None)]


@pytest.mark.parametrize("ranges", [True, False])
def test_goes_on_after_a_broken_connection(hub, resolve, ranges):
    hub.cuts, hub.ranges = [1000, 5000], ranges
    assert contents(resolve())[SINGLE] == WEIGHTS
    assert hub.downloads()[-1] == (SINGLE, "bytes=6000-" if ranges else None)


def test_goes_on_after_being_stopped(hub, resolve, tmp_path):
    hub.cuts = [200_000]
    assert "stopped" in resolve("owner/tiny", "weights", 100_000, status=1).stderr
    (partial,) = tmp_path.glob("hub/*/blobs/*.incomplete")
    assert partial.stat().st_size > 100_000
    done = partial.stat().st_size
    assert "HF_HUB_OFFLINE" in resolve(HF_HUB_OFFLINE="True", status=1).stderr
    assert contents(resolve())[SINGLE] == WEIGHTS
    assert hub.downloads()[-1] == (SINGLE, f"bytes={done}-")


@pytest.mark.parametrize(
    ("size", "cause"),
    [(len(WEIGHTS) + 1, "announced"), (len(WEIGHTS) - 1, "announced"), (2**58, "disk space")],
)
def test_checks_sizes(hub, resolve, tmp_path, size, cause):
    resolve("owner/tiny", "config")
    hub.overrides = {"X-Linked-Size": size}
    assert cause in resolve(status=1).stderr
    assert not list(tmp_path.rglob(SINGLE))


def test_waits_for_the_lock_of_another_downloader(hub, drive, environment, tmp_path):
    with filelock.FileLock(tmp_path / "hub" / ".locks" / "models--owner--tiny" / f"{ETAG}.lock"):
        process = drive.start("hub", "owner/tiny", "weights", env=environment)
        assert "waiting for another process" in process.stderr.readline()
        (tmp_path / "hub" / "models--owner--tiny" / "blobs" / ETAG).write_bytes(WEIGHTS)
    assert (Path(process.communicate()[0].strip()) / SINGLE).read_bytes() == WEIGHTS
    assert (SINGLE, None) not in hub.downloads()


def test_reports_the_progress_of_another_downloader(hub, resolve, tmp_path):
    hub.cuts = [200_000]
    resolve("owner/tiny", "weights", 100_000, status=1)
    with filelock.FileLock(tmp_path / "hub" / ".locks" / "models--owner--tiny" / f"{ETAG}.lock"):
        # The driver stops once it has heard of so many bytes.
        assert "stopped" in resolve("owner/tiny", "weights", 100_000, status=1).stderr


def test_uses_the_cache_when_the_hub_is_down(hub, resolve):
    folder = resolve().stdout
    hub.answer = lambda *_: 1 / 0  # the server hangs up
    result = resolve()
    assert result.stdout == folder
    assert "using the cached copy" in result.stderr
    assert "no answer from" in resolve("owner/other", "config", status=1).stderr


def test_the_token_goes_to_the_hub_alone(hub, resolve, tmp_path):
    hub.token = "hf_example"
    assert "gated" in resolve(status=1).stderr
    resolve("tiny", "config", HF_TOKEN="hf_example")
    (tmp_path / "token").write_text("hf_example\r\n")
    assert contents(resolve())[SINGLE] == WEIGHTS
    sent = [
        headers["Authorization"] for server, _, _, headers in hub.requests if server is hub.storage
    ]
    assert sent == [None]


def test_refuses_a_description_past_its_limit(hub, resolve):
    hub.files |= {f"{i:01000}": b"" for i in range(4000)}
    assert contents(resolve("owner/tiny", "config")) == SMALL
    hub.files |= {f"{i:01000}": b"" for i in range(4200)}
    assert "longer than 4 MiB" in resolve("owner/tiny", "config", status=1).stderr


def test_names_from_the_server_stay_in_the_cache(hub, resolve, tmp_path):
    hub.commit = "../../../" + "a" * 31
    assert "names no commit" in resolve(status=1).stderr
    hub.commit, hub.overrides = "a" * 40, {"X-Linked-ETag": '"ab/../../../../escaped"'}
    assert "no usable ETag" in resolve(status=1).stderr
    hub.overrides = {}
    hub.files = SMALL | {f"{SINGLE}.index.json": b'{"weight_map": {"a": "../../../../escaped"}}'}
    assert "not a file of its folder" in resolve(status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["hub"]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("owner/tinny", "no such folder here, and as a hub name: not found"),
        ("owner/tiny@v9", "no such revision"),
        ("owner/tiny@../x", "not a hub name"),
        ("./models/lama", "no such folder, and not a hub name"),
        (__file__, "name the folder"),
    ],
)
def test_names_a_wrong_model(resolve, model, cause):
    assert cause in resolve(model, "weights", status=1).stderr


def test_refuses_what_it_cannot_read_before_downloading_it(hub, resolve):
    hub.files["config.json"] = b'{"quantization_config": {"quant_method": "gptq"}}'
    assert "quantized (gptq)" in resolve(status=1).stderr
    hub.files = {"tiny.gguf": b"GGUF"}
    assert "GGUF" in resolve(status=1).stderr
    assert {name for name, _ in hub.downloads()} == set(SMALL)
