"""Downloads from a mock hub, into a cache that is shared with huggingface_hub."""

import hashlib
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import filelock
import huggingface_hub
import mock_hub
import models
import pytest
from command import Command, read_until, run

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
    return hub.environment(tmp_path)


@pytest.fixture
def resolve(drive, environment):
    def resolve(*words, status=0, **changes):
        words = words or ("owner/tiny", "weights")
        return drive("hub", *words, status=status, env=environment | changes)

    return resolve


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
        ("https://huggingface.co/owner/tiny/resolve/main/m.gguf", "is a web address"),
        ("hf.co/owner/tiny:Q4_K_M", "as OWNER/NAME:Q4_K_M"),
        (__file__, "name the folder"),
    ],
)
def test_names_a_wrong_model(resolve, model, cause):
    assert cause in resolve(model, "weights", status=1).stderr


def test_refuses_what_it_cannot_read_before_downloading_it(hub, resolve, overspill, environment):
    config = b'{"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}'
    hub.files["config.json"] = config
    said = overspill("generate", "owner/tiny", prompt="a", env=environment, status=1).stderr
    assert 'quant_method is "gptq"' in said
    hub.files = {"tiny.onnx": b"ONNX"}
    assert "ONNX" in resolve(status=1).stderr
    assert {name for name, _ in hub.downloads()} == set(SMALL)


# ---- Digests ----


def blobs(home):
    return {path.name for path in home.glob("hub/*/blobs/*")}


@pytest.mark.parametrize("name", [SINGLE, "tokenizer.json"])
def test_a_damaged_download_stays_out_of_the_cache(hub, resolve, tmp_path, name):
    hub.served[name] = hub.files[name][:-1] + b"?"
    assert f"{name}: the download is damaged" in resolve(status=1).stderr
    assert all(path.read_bytes() in hub.files.values() for path in tmp_path.glob("hub/*/blobs/*"))
    assert not list(tmp_path.rglob(name))
    hub.served.clear()
    assert contents(resolve()) == SMALL | {SINGLE: WEIGHTS}


@pytest.mark.parametrize("length", [2_000_000, len(WEIGHTS), len(WEIGHTS) + 1])
def test_another_tools_partial_file_is_not_trusted(resolve, tmp_path, length):
    resolve("owner/tiny", "config")
    with (tmp_path / f"hub/models--owner--tiny/blobs/{ETAG}.incomplete").open("wb") as file:
        file.write(WEIGHTS[:1000])
        file.truncate(length)
    assert contents(resolve())[SINGLE] == WEIGHTS


@pytest.mark.parametrize("kind", ["sha1", "sha256"])
def test_small_files_go_by_gits_blob_id(hub, resolve, tmp_path, kind):
    hub.files = {"config.json": b"{}"}
    run("git", "init", "--quiet", f"--object-format={kind}", tmp_path / "git")
    blob_id = run("git", "hash-object", "--stdin", input="{}", cwd=tmp_path / "git").strip()
    hub.overrides = {"X-Linked-ETag": f'W/"{blob_id}"'}
    assert not resolve("owner/tiny", "config").stderr
    assert blobs(tmp_path) == {blob_id}


def test_a_mirror_without_digests_is_named_and_not_resumed(hub, resolve, tmp_path):
    resolve("owner/tiny", "config")
    hub.overrides = {"X-Linked-ETag": '"abc"'}
    (tmp_path / "hub/models--owner--tiny/blobs/abc.incomplete").write_bytes(bytes(1000))
    result = resolve()
    assert f"no digest of {SINGLE}" in result.stderr
    assert contents(result)[SINGLE] == WEIGHTS


def test_a_download_leaves_the_page_cache_empty(hub, resolve, build):
    hub.files[SINGLE] = WEIGHTS * 7
    with tempfile.TemporaryDirectory(dir=build) as home:  # on a disk, which /tmp may not be
        folder = Path(resolve(HF_HOME=home).stdout.strip())
        assert int(run("fincore", "-nbo", "RES", folder / SINGLE)) == 0


# ---- Trouble ----


@pytest.mark.parametrize("kind", ["api", "HEAD", "GET", "storage"])
def test_every_request_is_tried_again(hub, resolve, kind):
    hub.troubles[kind] = [(502, {})] + [(status, {"Retry-After": 0}) for status in (408, 429, 503)]
    assert contents(resolve()) == SMALL | {SINGLE: WEIGHTS}
    assert not hub.troubles[kind]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"Retry-After": 77}, 77), ({"RateLimit": '"api";r=0;t=200', "Retry-After": 1}, 201)],
)
def test_waits_as_long_as_the_hub_asks(hub, drive, environment, headers, seconds):
    hub.troubles["api"] = [(429, headers)]
    with drive.start("hub", "owner/tiny", "config", env=environment) as process:
        read_until(process.stderr, f"trying again in {seconds} s")
        process.kill()
    assert len(hub.requests) == 1


def test_gives_up_in_the_end(hub, resolve):
    hub.troubles["api"] = [(503, {"Retry-After": 0, "X-Error-Message": "Back soon"})] * 8
    assert "HTTP 503: Back soon" in resolve(status=1).stderr
    hub.troubles["api"] = [(429, {"Retry-After": 3600})]
    assert "try again in 60 minutes" in resolve(status=1).stderr
    assert len(hub.requests) == 9


def test_a_cached_model_does_not_wait_for_the_hub(hub, resolve):
    folder = resolve().stdout
    hub.troubles["api"] = [(429, {"Retry-After": 500})]
    result = resolve()
    assert result.stdout == folder
    assert "too many requests" in result.stderr


def test_passes_on_why_the_hub_refuses(hub, resolve):
    hub.troubles["api"] = [
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"})
    ]
    said = resolve(HUGGING_FACE_HUB_TOKEN="hf_old", status=1).stderr
    assert "rejected the token from HUGGING_FACE_HUB_TOKEN (HTTP 401: Invalid credentials" in said
    assert "hf_old" not in said
    hub.troubles["HEAD"] = [(403, {"X-Error-Message": "Access is disabled.\x1b[2J"})]
    assert "refused (HTTP 403: Access is disabled.)" in resolve(status=1).stderr


def test_a_huge_file_is_asked_for_in_ranges(hub, resolve, tmp_path):
    resolve("owner/tiny", "config")
    size = 2**30 + 1
    if shutil.disk_usage(tmp_path).free < 2 * size:
        pytest.skip("too little free disk")
    hub.overrides = {"X-Linked-Size": size}
    hub.content = lambda data, _: (206, {}, data) if len(hub.downloads()) < 4 else (400, {}, b"")
    assert "hf download" in resolve(status=1).stderr
    assert [asked for _, asked in hub.downloads()[2:]] == [
        f"bytes=0-{2**30 - 1}",
        f"bytes={len(WEIGHTS)}-{size - 1}",
    ]


# ---- Variables ----

THEIR_READING = """
import json
from huggingface_hub import constants, utils
token = utils.build_hf_headers().get("authorization")
print(json.dumps([constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE, token]))
"""


@pytest.mark.parametrize(
    "variables",
    [
        {"HUGGINGFACE_HUB_CACHE": "~/old", "HUGGING_FACE_HUB_TOKEN": "old"},
        {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "${HOME}/$PART-$NO_PART", "PART": "new"}
        | {"HUGGING_FACE_HUB_TOKEN": "old", "HF_TOKEN": "new"},
        {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "yes", "HF_TOKEN": "new", "HF_HOME": "~"},
        {"TRANSFORMERS_OFFLINE": "1", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""},
        {"TRANSFORMERS_OFFLINE": "1", "HF_HUB_OFFLINE": ""},
    ],
)
def test_variables_mean_what_they_do_to_huggingface_hub(
    hub, resolve, environment, tmp_path, variables
):
    (tmp_path / "token").write_text("saved")
    variables = variables | {"HOME": tmp_path}
    theirs = Command(sys.executable, tmp_path)("-c", THEIR_READING, env=environment | variables)
    cache, offline, token = json.loads(theirs.stdout)
    hub.requests.clear()
    ours = resolve("owner/tiny", "config", status=int(offline), **variables)
    assert f"{cache}/models--owner--tiny" in (ours.stderr if offline else ours.stdout)
    assert {request[3]["Authorization"] for request in hub.requests} == (
        set() if offline else {token}
    )


def test_links_can_be_forbidden(hub, resolve):
    linked = resolve()
    hub.commit, hub.files["config.json"] = "b" * 40, b"{}"
    plain = resolve(HF_HUB_DISABLE_SYMLINKS="1")
    assert not any(file.is_symlink() for file in Path(plain.stdout.strip()).iterdir())
    assert contents(plain)[SINGLE] == contents(linked)[SINGLE] == WEIGHTS


# ---- Revisions ----


def test_a_ref_moves_only_to_a_whole_model(hub, overspill, environment, tmp_path):
    hub.files = {file.name: file.read_bytes() for file in models.folder("llama").iterdir()}
    data = models.write_rows(tmp_path / "rows.jsonl", models.rows([9]))
    ref = tmp_path / "hub/models--owner--tiny/refs/main"

    def score(offline="0", **flags):
        env = environment | {"HF_HUB_OFFLINE": offline}
        return overspill("eval", "owner/tiny", data=data, env=env, **flags)

    loss = score().rows[0]["loss"]
    hub.commit = "b" * 40
    score(dry_run=True)
    assert ref.read_text() == "a" * 40
    assert score(offline="1").rows[0]["loss"] == loss
    score()
    assert ref.read_text() == "b" * 40
    hub.requests.clear()
    score()
    assert len(hub.requests) == 1


def test_a_cached_commit_costs_no_call(hub, resolve):
    folder = resolve().stdout
    hub.requests.clear()
    assert resolve(f"owner/tiny@{hub.commit}", "weights").stdout == folder
    assert not hub.requests


def test_a_commit_that_another_tool_cached_in_part_is_completed(hub, resolve, tmp_path):
    for name in ("config.json", SINGLE):
        huggingface_hub.hf_hub_download(
            "owner/tiny", name, cache_dir=tmp_path / "hub", endpoint=hub.front.url, token=False
        )
    assert "tokenizer.json" in contents(resolve(f"owner/tiny@{hub.commit}", "weights"))


# ---- Which files ----

ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"low rank"}


@pytest.mark.parametrize("named", ["other.safetensors", "other.safetensors.index.json"])
def test_fetches_the_weights_that_the_config_names(hub, resolve, named):
    wanted = {"config.json": json.dumps({"transformers_weights": named}).encode()}
    wanted |= {named: b'{"weight_map": {"a": "other.safetensors"}}', "other.safetensors": b"other"}
    hub.files = wanted | {SINGLE: WEIGHTS}
    assert contents(resolve()) == contents(resolve(HF_HUB_OFFLINE="1")) == wanted


def test_an_adapter_brings_its_tokenizer(hub, resolve):
    texts = {"tokenizer.json": b"{}", "chat_template.jinja": b"x", "generation_config.json": b"{ }"}
    hub.files |= ADAPTER | texts
    assert contents(resolve("owner/tiny", "adapter")) == ADAPTER | texts


def test_a_model_brings_the_adapter_beside_it(hub, resolve):
    hub.files |= ADAPTER
    assert contents(resolve()) == SMALL | ADAPTER | {SINGLE: WEIGHTS}
