"""Generation and evaluation on several ranks."""

import contextlib
import json
import os

import chats
import mock_hub
import models
import parity
import pytest
import torch

PROMPTS = models.rows([3, 70, 1, 130, 18, 9, 44])
# Many tokens end a row, so that rows end at different times.
UNEVEN = {"vocab_size": 401, "intermediate_size": 1201, "eos_token_id": list(range(0, 401, 13))}


def generate(command, folder, scratch, rows=PROMPTS, status=0, **flags):
    path = models.write_rows(scratch / "prompts.jsonl", rows)
    flags = {"max_new_tokens": 20, "threads": 1, "report": scratch / "report.json"} | flags
    return command("generate", folder, "--input", path, status=status, **flags)


def report_in(scratch):
    return json.loads((scratch / "report.json").read_text())


@pytest.mark.quick
@pytest.mark.parametrize("flags", [{}, {"tensor_parallel": True}, {"zero_stage": 3}])
def test_output_is_that_of_one_process(overspill, paced_on, tmp_path, flags):
    folder = models.folder("llama", "bf16", **UNEVEN)
    rows = [*PROMPTS, PROMPTS[0], {"input_ids": [5, 6, 7] * 20}]
    expected = generate(overspill, folder, tmp_path, rows, temperature=0.8).rows
    assert len({len(row["token_ids"]) for row in expected}) > 3
    for ranks in (2, 3):
        flags = flags | {"temperature": 0.8, "batch_size": ranks}
        assert generate(paced_on(ranks), folder, tmp_path, rows, **flags).rows == expected


def test_prompts_are_divided(on, tmp_path):
    generate(on(3), models.folder("llama"), tmp_path)
    assert report_in(tmp_path)["prompt_tokens"] == 3 + 130 + 44  # rank 0's


def test_more_ranks_than_prompts(overspill, on, tmp_path):
    folder = models.folder("llama")
    for rows in (PROMPTS[:2], PROMPTS[:1]):
        expected = generate(overspill, folder, tmp_path, rows).rows
        assert generate(on(3), folder, tmp_path, rows).rows == expected


def test_a_long_prompt_on_another_rank_spares_the_rest(on, tmp_path):
    rows = [PROMPTS[0], *models.rows([300]), *PROMPTS[1:3]]
    result = generate(on(2), models.folder("llama"), tmp_path, rows, status=1, ignore_eos=True)
    assert [row["finish_reason"] for row in result.rows] == ["length", "error", "length", "length"]
    assert result.stderr.count("prompts.jsonl:2: the prompt has 300 tokens") == 1


def test_long_prompts_are_counted_over_all_ranks(on, tmp_path):
    result = generate(on(2), models.folder("llama"), tmp_path, models.rows([3, 300, 280]), status=1)
    first = f"{tmp_path}/prompts.jsonl:2: the prompt has 300 tokens"
    assert f"overspill: 2 prompts are too long; the first: {first}" in result.stderr


@pytest.mark.parametrize("name", [*models.FAMILIES, "opt-350m"])
def test_tensor_parallel_matches_transformers(on, tmp_path, name):
    folder = models.folder(name)
    outputs = parity.generate(on(3), folder, PROMPTS[:4], tmp_path, 5, tensor_parallel=True)
    parity.assert_greedy(models.load(folder), outputs, 5)


@pytest.mark.parametrize("flags", [{"quantize": "int4"}, {"draft": "self"}])
def test_tensor_parallel_with_quantized_weights(overspill, paced_on, tmp_path, flags):
    folder = models.folder("llama", "bf16", tie_word_embeddings=True, **UNEVEN)
    expected = generate(overspill, folder, tmp_path, **flags).rows
    assert generate(paced_on(3), folder, tmp_path, tensor_parallel=True, **flags).rows == expected
    assert "draft" not in flags or report_in(tmp_path)["right_guesses"] > 0


def test_ranks_with_unequal_threads_draft_alike(overspill, paced_on, tmp_path):
    """A draft token costs a rank less the more threads it has."""
    folder, flags = models.folder("llama", "bf16"), {"rows": PROMPTS[:1], "ignore_eos": True}
    expected = generate(overspill, folder, tmp_path, **flags).rows
    ranks = paced_on(2, each='[ $RANK = 0 ] || set -- "$@" --threads 4')
    ours = generate(ranks, folder, tmp_path, tensor_parallel=True, draft=folder, **flags).rows
    assert ours == expected
    assert report_in(tmp_path)["right_guesses"] > 0


@pytest.mark.memory
def test_tensor_parallel_reads_and_holds_a_share(overspill, on, tmp_path):
    folder = models.folder("large", "bf16", hidden_size=720)
    share = (folder / "model.safetensors").stat().st_size / 2
    flags = {"tensor_parallel": True, "rows": PROMPTS[:3], "max_new_tokens": 4}
    expected = generate(on(2), folder, tmp_path, **flags).rows
    report = report_in(tmp_path)
    assert report["state"]["weights"]["bytes"] < 1.1 * share
    assert all(0.9 * share < rank["disk_read_bytes"] < 1.1 * share for rank in report["by_rank"])
    least = report["minimum_memory_bytes"]
    assert generate(on(2), folder, tmp_path, memory=least, **flags).rows == expected
    assert all(rank["peak_memory_bytes"] <= least for rank in report_in(tmp_path)["by_rank"])


@pytest.mark.parametrize("flags", [{}, {"zero_stage": 3}])
@pytest.mark.parametrize("count", [2, 7])
def test_evaluation_counts_each_row_once(on, tmp_path, count, flags):
    folder = models.folder("gpt2")
    rows = parity.mask_prompts(models.rows([90, 7, 33, 65, 2, 120, 41][:count]))
    with torch.no_grad():
        loss, targets = parity.mean_loss(models.load(folder), rows)
    parity.evaluate(on(3), folder, rows, tmp_path, report=tmp_path / "report.json", **flags)
    least = report_in(tmp_path)["minimum_memory_bytes"]
    ours = parity.evaluate(on(3), folder, rows, tmp_path, memory=least, **flags)
    assert ours["tokens"] == targets
    assert ours["loss"] == pytest.approx(float(loss), rel=parity.ROUNDING)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    models.copy(models.folder("llama", vocab_size=258), folder)
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant: "
    chats.write_tokenizer(folder, turns)
    return folder


@pytest.mark.parametrize("flags", [{}, {"tensor_parallel": True}])
def test_text_comes_once_and_standard_input_reaches_all(overspill, on, talker, flags):
    jobs = [
        (("generate", talker, "--prompt", "One"), ""),
        (("generate", talker, "--prompt", "One", "--prompt", "Two", "--prompt", "Three"), ""),
        (("generate", talker, "--input", "-"), '{"prompt": "One"}\n{"prompt": "Two"}\n'),
        (("chat", talker), f"Hello\n{'Too long. ' * 99}\nAnd again\n"),
    ]
    for words, typed in jobs:
        expected = overspill(*words, input=typed, max_new_tokens=6).stdout
        assert expected.strip()
        assert on(2)(*words, input=typed, max_new_tokens=6, **flags).stdout == expected


def test_only_rank_0_speaks(overspill, on, talker, tmp_path):
    typed = '{"text": "One two"}\n'
    expected = overspill("tokenize", talker, "--input", "-", input=typed).stdout
    assert on(2)("tokenize", talker, "--input", "-", input=typed).stdout == expected
    assert on(2)("--version").stdout == overspill("--version").stdout
    assert on(3)("eval", talker, "--nonsense", status=2).stderr.count("overspill: ") == 1
    assert generate(on(3), talker, tmp_path).stderr.count("Plan to generate") == 1


def test_ranks_on_one_host_download_a_model_once(overspill, on, tmp_path):
    folder = models.folder("llama")
    data = models.write_rows(tmp_path / "rows.jsonl", PROMPTS[:2])
    hub = mock_hub.Hub({file.name: file.read_bytes() for file in folder.iterdir()})
    env = dict.fromkeys(["HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"])
    env |= {"HF_ENDPOINT": hub.front.url, "HF_HOME": tmp_path, "no_proxy": "127.0.0.1"}
    with contextlib.closing(hub):
        (score,) = on(3)("eval", "owner/tiny", data=data, env=env).rows
    assert score == pytest.approx(overspill("eval", folder, data=data).rows[0])
    assert sorted(name for name, _ in hub.downloads()) == sorted(hub.files)


def test_ranks_1_works_alone(on, talker):
    lines = on(2)("generate", talker, dry_run=True, ranks=1).stdout
    assert lines.count("Plan to generate") == 2
    assert "ranks:" not in lines


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_ranks_divide_the_host(overspill, on, talker, tmp_path):
    def plan(command, **flags):
        flags |= {"dry_run": True, "report": tmp_path / "report.json"}
        result = command("generate", talker, **flags)
        return report_in(tmp_path), result.stderr

    alone, _ = plan(overspill)
    shared, notices = plan(on(2))
    assert shared["threads"] == (alone["threads"] + 1) // 2
    assert shared["memory_budget_bytes"] < 0.7 * alone["memory_budget_bytes"]
    assert "--bind-to none" not in notices
    core = min(os.sched_getaffinity(0))
    bound = f'set -- taskset -c {core} "$@"'
    for ranks in (1, 2):
        assert "--bind-to none" in plan(on(ranks, each=bound))[1]
    assert "--bind-to none" in plan(on(2, each=bound), threads=2)[1]
    assert "--bind-to none" not in plan(on(2, each=bound), threads=1)[1]
