"""What dry runs choose and advise for models of real shapes, on a machine of a known speed."""

import itertools
import json
import re

import pytest
from command import json_lines

MIB, GIB = 1 << 20, 1 << 30
KEYS = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
KEYS += ["num_key_value_heads", "vocab_size", "tie_word_embeddings"]
SHAPES = {
    "135M": [576, 1536, 30, 9, 3, 49152, True],
    "7B": [4096, 11008, 32, 32, 32, 32000, False],
    "70B": [8192, 28672, 80, 64, 8, 128256, False],
}
LORA = {"lora_rank": 16, "max_length": 96, "per_device_train_batch_size": 8}


def write_config(folder, shape):
    config = dict(zip(KEYS, SHAPES[shape], strict=True))
    config |= {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def plan(forecast, tmp_path):
    """Gives the report, with the plan's `text`. Every processor plans as the plainest does."""

    def run(command, shape, prompts=0, cores=8, status=0, **flags):
        write_config(tmp_path, shape)
        words = [command, tmp_path, *(["--input", "-"] if prompts else [])]
        flags["input"] = json_lines([{"input_ids": [5] * 20}] * prompts)
        report, env = tmp_path / "report.json", {"CORES": cores, "OVERSPILL_CPU": "portable"}
        result = forecast(*words, report=report, env=env, status=status, **flags)
        return result.stderr if status else json.loads(report.read_text()) | {"text": result.stdout}

    return run


def line_of(report, label):
    found = re.search(rf"^  {label}: +(.*)", report["text"], re.MULTILINE)
    return found[1] if found else ""


def bytes_of(text):
    number, unit = re.search(r"([\d.]+) ?([KMGTP])iB", text).groups()
    return float(number) * 1024 ** (1 + "KMGTP".index(unit))


def written_in_all(report):
    found = re.search("about (.*) written in all", report["text"])
    return bytes_of(found[1]) if report["planned_written_bytes_per_pass"] else 0


# ---- Threads


@pytest.mark.parametrize("cores", [80, 256])
@pytest.mark.parametrize("command", ["generate", "train"])
def test_default_threads_leave_the_budget_to_the_job(plan, command, cores):
    flags = {"max_length": 128} if command == "train" else {}
    assert 4 <= plan(command, "135M", cores=cores, memory="128MiB", **flags)["threads"] <= 12


def test_the_stated_minimum_allows_for_the_threads_that_it_would_run(plan):
    ample = plan("eval", "135M", cores=256, memory="4GiB")
    assert ample["threads"] == 64
    least = ample["minimum_memory_bytes"]
    assert plan("eval", "135M", cores=256, memory=least)["minimum_memory_bytes"] == least
    for memory in (least - 1, "8MiB"):
        assert f"needs {least} bytes" in plan("eval", "135M", cores=256, memory=memory, status=1)


def test_threads_that_are_asked_for_are_run_or_refused(plan):
    assert plan("eval", "135M", threads=80, memory="1GiB")["threads"] == 80
    assert "fewer --threads" in plan("eval", "135M", threads=80, memory="96MiB", status=1)


# ---- Writing


def test_one_conversations_cache_stays_in_ram_when_it_is_small(plan):
    assert plan("generate", "70B", prompts=1, memory="64GiB")["spill_bytes"] == 0
    token_bytes = 80 * 2 * 8 * 128 * 2
    cache = plan("chat", "70B", memory="64GiB")["state"]["KV cache"]
    assert cache["resident_bytes"] > 3000 * token_bytes


def test_many_prompts_write_nothing_where_that_costs_no_time(plan):
    assert plan("generate", "70B", prompts=512, memory="64GiB")["spill_bytes"] == 0


def test_a_batch_file_keeps_room_only_for_its_own_lines(forecast, tmp_path):
    write_config(tmp_path, "135M")
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": [5]}}
    report = tmp_path / "report.json"
    forecast("generate", tmp_path, "--input", "-", input=json_lines([line] * 2), report=report)
    token_bytes = 30 * 2 * 3 * 64 * 2
    assert json.loads(report.read_text())["state"]["KV cache"]["bytes"] == 2 * 8192 * token_bytes


def test_lora_recomputes_where_spilling_would_wear_the_disk(plan):
    tight = plan("train", "135M", memory="192MiB", **LORA)
    assert tight["recompute"]
    assert 0 < tight["planned_written_bytes_per_pass"] < 160 * MIB
    steps_a_day = 86400 * tight["predicted_tokens_per_second"] / 768
    expected = steps_a_day * tight["planned_written_bytes_per_pass"]
    assert bytes_of(line_of(tight, "wear")) == pytest.approx(expected, rel=0.01)
    ample = plan("train", "135M", memory="1GiB", **LORA)
    assert not ample["recompute"]
    assert not line_of(ample, "wear")


@pytest.mark.parametrize("memory", ["128MiB", "1GiB"])
def test_the_updates_traffic_is_no_reason_to_recompute(plan, memory):
    """It moves in the forward pass, and recomputing lengthens the backward pass."""
    flags = {"max_length": 128, "per_device_train_batch_size": 1, "memory": memory}
    report = plan("train", "135M", cores=8, **flags)
    assert report["planned_written_bytes_per_pass"] > 6 * report["parameters"]
    assert not report["recompute"]


@pytest.mark.parametrize(
    ("command", "shape", "flags", "named"),
    [
        ("generate", "7B", {"prompts": 1024, "max_new_tokens": 4096}, {"memory"}),
        ("train", "135M", LORA | {"memory": "192MiB", "max_steps": 10**5}, {"memory"}),
        ("train", "135M", {"max_length": 16, "max_steps": 10**4}, {"memory", "optim"}),
    ],
)
def test_advice_on_wear_keeps_its_word(plan, command, shape, flags, named):
    flags = {"memory": "256MiB"} | flags
    before = plan(command, shape, **flags)
    advice = re.findall(r"--([a-z-]+) (\w+): ([^;]+)", line_of(before, "warning"))
    assert {flag for flag, _, _ in advice} >= named
    assert ("--lora-rank" in line_of(before, "warning")) == ("optim" in named)
    for flag, value, amount in advice:
        written = written_in_all(plan(command, shape, **flags | {flag.replace("-", "_"): value}))
        assert written <= 0.8 * written_in_all(before)
        assert written <= 1.1 * (0 if amount == "nothing" else bytes_of(amount))


# ---- The forecast


def test_more_memory_and_fewer_bits_never_promise_less(plan):
    flags = {"prompts": 8, "max_new_tokens": 200}
    reports = [plan("generate", "7B", memory=size * GIB, **flags) for size in (2, 6, 12, 14)]
    rates = [report["predicted_tokens_per_second"] for report in reports]
    assert rates == sorted(rates)
    for report, flag in itertools.product(reports[:2], ("--memory", "--quantize")):
        gains = re.findall(rf"{flag} [^:]+: ([\d.]+) times", line_of(report, "faster"))
        assert gains
        assert all(float(less) < float(more) for less, more in itertools.pairwise(gains))
    memory, gain = re.findall(r"--memory (\w+): ([\d.]+)", line_of(reports[1], "faster"))[-1]
    advised = plan("generate", "7B", memory=memory, **flags)["predicted_tokens_per_second"]
    assert advised / rates[1] == pytest.approx(float(gain), rel=0.05)
