"""Batching, the KV cache, speculation and chat: faster ways to the same tokens."""

import json
import os
import pty
import re
import select
import signal
import subprocess

import chats
import models
import pytest
import torch
import transformers
from command import PATIENCE_SECONDS, json_lines

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = [{}, {"temperature": 0.6, "top_k": 4, "repetition_penalty": 1.1, "seed": 5}]


@pytest.fixture
def generate(paced, tmp_path):
    """Gives each row's results, and the report."""

    def run(folder, rows, status=0, **flags):
        flags = {"max_new_tokens": 40, "ignore_eos": True} | flags
        flags = {name: value for name, value in flags.items() if value is not False}
        path, report = models.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "report.json"
        report.unlink(missing_ok=True)
        result = paced("generate", folder, "--input", path, status=status, report=report, **flags)
        outputs = [] if flags.get("dry_run") else result.rows
        return outputs, json.loads(report.read_text()) if status == 0 else result.stderr

    return run


def tightest(generate, folder, rows, **flags):
    return generate(folder, rows, dry_run=True, **flags)[1]["minimum_memory_bytes"]


@pytest.mark.quick
@pytest.mark.parametrize("sampling", SAMPLING, ids=["greedy", "sampled"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3-longrope"])
def test_no_draft_changes_a_bit(generate, family, sampling):
    folder, other = models.folder(family), models.folder("gpt2", n_positions=70)
    rows = models.rows([5, 37, 61])
    slow = sampling | {"deepspeed": json.dumps(on_disk(folder)), "batch_size": 2}
    plain, report = generate(folder, rows, draft="none", **sampling)
    assert report["guesses"] == 0
    assert generate(folder, rows, **slow)[0] == plain
    for draft in (other, "self", folder):
        drafted, report = generate(folder, rows, draft=draft, **slow)
        assert drafted == plain
    assert report["right_guesses"] == report["guesses"] > 0  # a model is its own perfect draft


def on_disk(folder):
    offload = {"device": "nvme", "nvme_path": str(folder.parent)}
    return {"zero_optimization": {"stage": 3, "offload_param": offload}}


def test_a_useless_draft_is_given_up(generate):
    folder, rows = models.folder("llama"), models.rows([9])
    _, report = generate(folder, rows, draft=models.folder("gpt2"), max_new_tokens=200)
    assert 0 < report["guesses"] < 100


def test_a_draft_with_another_vocabulary_is_refused(generate):
    _, message = generate(
        models.folder("llama"), models.rows([9]), draft=models.folder("large"), status=1
    )
    assert "9001" in message
    assert "tokenizer" in message


@pytest.mark.memory
def test_a_draft_lives_within_the_budget(generate):
    folder, rows = models.folder("large"), models.rows([20, 7])
    least = tightest(generate, folder, rows, draft="self")
    assert least > tightest(generate, folder, rows)
    for budget in (least, least + (8 << 20)):
        _, report = generate(folder, rows, draft="self", memory=budget, max_new_tokens=40)
        assert report["peak_memory_bytes"] <= budget
        assert report["guesses"] > 0
    assert str(least) in generate(folder, rows, draft="self", memory=least - 1, status=1)[1]


@pytest.mark.quick
def test_a_spilled_kv_cache_gives_the_same_bits(generate):
    folder = models.folder("llama", num_hidden_layers=6, head_dim=64)
    rows = models.rows([200, 130, 3, 64, 65])
    resident, report = generate(folder, rows)
    assert report["disk_written_bytes"] == 0
    spilled, report = generate(folder, rows, memory=tightest(generate, folder, rows))
    assert report["state"]["KV cache"]["resident_bytes"] == 0
    assert report["disk_written_bytes"] > 0
    assert spilled == resident


@pytest.mark.quick
@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_a_shared_start_is_computed_once(generate, batch_size):
    folder, (start,) = models.folder("llama"), models.rows([128], seed=9)
    rows = [{"input_ids": start["input_ids"] + row["input_ids"]} for row in models.rows([4] * 6)]
    flags = {"max_new_tokens": 3, "draft": "none"}
    shared, report = generate(folder, rows, batch_size=batch_size, **flags)
    assert report["run_tokens"] == 128 + 6 * (4 + 2)
    assert shared == [generate(folder, [row], **flags)[0][0] for row in rows]


def test_each_listed_end_token_stops_its_own_row(generate, tmp_path):
    folder, rows = models.copy(models.folder("llama"), tmp_path / "model"), models.rows([5, 9, 14])
    endless = [row["token_ids"] for row in generate(folder, rows, max_new_tokens=9)[0]]
    ends = [endless[0][2], endless[1][6]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    outputs, _ = generate(folder, rows, max_new_tokens=9, ignore_eos=False)
    reference = models.load(folder)
    for row in outputs:
        ids = reference.generate(torch.tensor([row["input_ids"]]), max_new_tokens=9)[0].tolist()
        assert row["input_ids"] + row["token_ids"] == ids
    assert [row["token_ids"][-1] for row in outputs[:2]] == ends
    assert [row["finish_reason"] for row in outputs] == ["stop", "stop", "length"]


def test_an_embedding_may_be_larger_than_its_tokenizer(generate, tmp_path):
    folder = models.copy(models.folder("llama", vocab_size=600), tmp_path / "model")
    tokenizer = chats.write_tokenizer(folder)
    ((row,), _) = generate(folder, [{"prompt": "fog"}])
    assert min(row["token_ids"]) < len(tokenizer) <= max(row["token_ids"])
    assert row["generated_text"] == tokenizer.decode(row["token_ids"], skip_special_tokens=True)


def test_an_embedding_may_be_smaller_than_its_tokenizer(generate, tmp_path):
    folder = models.copy(models.folder("llama"), tmp_path / "model")
    tokenizer = chats.write_tokenizer(folder)
    assert max(tokenizer("fog").input_ids) < models.VOCABULARY <= tokenizer.eos_token_id
    generate(folder, [{"prompt": "fog"}])
    _, said = generate(folder, [{"prompt": "fog"}, {"prompt": "fog</s>"}], status=1)
    assert "rows.jsonl:2" in said
    assert "vocabulary" in said


def test_finished_rows_make_room_at_once(generate):
    """One row is 60 tokens from the end of the context; the others, 2."""
    folder, rows = models.folder("llama"), models.rows([196] + [254] * 7)
    outputs, report = generate(folder, rows, batch_size=2, max_new_tokens=60, draft="none")
    assert [len(row["token_ids"]) for row in outputs] == [60] + [2] * 7
    assert [row["input_ids"] for row in outputs] == [row["input_ids"] for row in rows]
    assert report["passes"] < 66  # fixed batches would need 60 + 3 * 2


def test_a_long_reply_holds_no_others_up(generate):
    """Meanwhile more rows finish than a spool keeps in memory."""
    short = [row | {"max_new_tokens": 1, "note": "n" * 300} for row in models.rows([2] * 1500)]
    long = {"input_ids": [3], "max_new_tokens": 100}
    rows = [long if i % 250 == 0 else row for i, row in enumerate(short)]
    folder, flags = models.folder("llama"), {"draft": "none", "temperature": 1}
    outputs, report = generate(folder, rows, batch_size=16, **flags)
    assert report["passes"] <= (1494 + 6 * 100) / 16 + 100  # full passes, and the last long reply
    assert outputs == generate(folder, rows, batch_size=1024, **flags)[0]

    rows = [long, *short[:3], *models.rows([300]), *short[:30]]  # one is too long to run
    outputs, _ = generate(folder, rows, batch_size=2, status=1, **flags)
    assert outputs == generate(folder, rows, status=1, **flags)[0]


def test_the_texts_of_prompts_that_waited_for_a_long_reply_come_in_order(overspill, model):
    prompts = ["a", *(chr(ord("A") + i) * 254 for i in range(25))]  # the context holds 256 tokens
    words = [word for prompt in prompts for word in ("--prompt", prompt)]
    texts = {
        overspill("generate", model, *words, "--ignore-eos", batch_size=size).stdout
        for size in (2, 26)
    }
    assert len(texts) == 1


def test_a_row_that_outgrows_longrope_leaves_room_for_the_others(generate):
    """It is computed again at 49 tokens, which is more than a pass of this job holds."""
    folder, rows = models.folder("phi3-longrope"), models.rows([9, 3, 3])
    flags = {"max_new_tokens": 60, "draft": "none"}
    together, report = generate(folder, rows, **flags)
    assert report["batch_size"] == 3
    assert together == generate(folder, rows, batch_size=1, **flags)[0]


def test_samples_follow_the_prompt_and_not_its_place(generate):
    folder, rows = models.folder("llama"), models.rows([6, 11, 4])
    first, _ = generate(folder, [*rows, rows[0]], temperature=1)
    assert first[0] != first[3]
    assert generate(folder, rows[::-1], temperature=1, batch_size=1)[0] == first[2::-1]
    assert generate(folder, rows, temperature=1, seed=1)[0] != first[:3]


def test_a_prompt_past_the_context_fails_alone(generate):
    folder, rows = models.folder("llama"), models.rows([5, 300, 8])
    outputs, message = generate(folder, rows, status=1)
    assert [row["finish_reason"] for row in outputs] == ["length", "error", "length"]
    assert outputs[::2] == generate(folder, rows[::2])[0]
    for text in (message, outputs[1]["error"]):
        assert "rows.jsonl:2" in text
        assert "300" in text
        assert "256" in text


def test_a_rows_own_error_field_gives_way_only_to_an_error(overspill):
    rows = json_lines(row | {"error": "mine"} for row in models.rows([5, 300]))
    result = overspill("generate", models.folder("llama"), "--input", "-", input=rows, status=1)
    assert [row["error"] == "mine" for row in result.rows] == [True, False]
    assert result.stdout.count('"error":') == 2


def test_a_running_job_says_how_long_it_will_take_and_corrects_that(paced, tmp_path):
    """A pass takes a second. Two rows make 2 tokens in each, until the second ends."""
    folder = models.copy(models.folder("llama"), tmp_path / "model", max_position_embeddings=1024)
    rows = json_lines({"input_ids": [3], "max_new_tokens": count} for count in (601, 61))
    flags = {"input": rows, "ignore_eos": True, "draft": "none"}
    said = paced("generate", folder, "--input", "-", **flags).stderr
    assert re.findall("At (.*) tokens a second, about (.*) are left", said) == [
        ("2", "4.5 minutes"),
        ("1", "7 minutes"),
    ]


def test_the_forecast_names_what_would_help(forecast, tmp_path):
    config = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 32000}  # the 7B shape
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = forecast("generate", tmp_path, memory="1GiB").stdout
    for remedy in ("tokens a second", "--memory", "8 times the prompts", "--quantize int4"):
        assert remedy in plan


# ---- Chat


def test_chat_answers_as_generate_does_and_keeps_its_cache(overspill, tmp_path):
    system = "Be brief. " * 30
    questions = ["What is the capital of France?", "And of Japan — 日本?"]
    flags = {"max_new_tokens": 10, "temperature": 0, "draft": "none"}
    report = tmp_path / "report.json"
    said = overspill(
        "chat", CHAT_MODEL, input="\r\n\n".join(questions), system=system, report=report, **flags
    )
    messages, replies = [{"role": "system", "content": system}], []
    for question in questions:
        messages.append({"role": "user", "content": question})
        row = json.dumps({"messages": messages})
        (answer,) = overspill("generate", CHAT_MODEL, "--input", "-", input=row, **flags).rows
        replies.append(answer["generated_text"])
        messages.append({"role": "assistant", "content": replies[-1]})
    assert "Paris" in replies[0]
    assert said.stdout == "".join(reply + "\n" for reply in replies)
    counts = json.loads(report.read_text())
    assert counts["run_tokens"] <= counts["prompt_tokens"] + counts["new_tokens"] - 64


def test_room_for_a_long_chat_does_not_displace_weights(forecast, tmp_path):
    config = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16384}))
    report = tmp_path / "report.json"
    forecast("chat", tmp_path, memory="1GiB", report=report)
    cache = json.loads(report.read_text())["state"]["KV cache"]
    assert cache["resident_bytes"] < cache["bytes"] / 4


def test_room_for_a_long_chat_is_not_forecast_as_work(forecast, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 512, "vocab_size": 999}
    config |= {"num_attention_heads": 4, "max_position_embeddings": 2**20}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def seconds(command, **flags):
        report = tmp_path / "report.json"
        forecast(command, tmp_path, max_new_tokens=1, report=report, **flags)
        return json.loads(report.read_text())["predicted_seconds"]

    # Both assume a prompt of 512 tokens. The room is 2048 times that.
    assert seconds("chat", context_length=2**20) == pytest.approx(seconds("generate"), rel=0.1)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A tiny model with a real tokenizer and template."""
    folder = models.copy(
        models.folder("llama", vocab_size=49152), tmp_path_factory.mktemp("chat") / "model"
    )
    transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).save_pretrained(folder)
    return folder


def test_chat_without_a_template_fails_before_the_first_message(overspill, talker, tmp_path):
    folder = models.copy(talker, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    assert "no chat template" in overspill("chat", folder, input="", status=1).stderr


def test_a_full_context_drops_the_oldest_exchanges(overspill, talker):
    lines = ["one two three " * 20] * 5 + ["far too long " * 200, "/clear", "hello"]
    said = overspill("chat", talker, input="\n".join(lines), max_new_tokens=3, ignore_eos=True)
    assert "forgotten the oldest" in said.stderr
    assert said.stderr.count("Your message is left out") == 1
    assert said.stderr.count("cut short") == 6


def test_a_message_that_cannot_fit_spares_the_conversation(overspill, talker):
    def chat(*lines):
        return overspill("chat", talker, input="\n".join(lines), max_new_tokens=9, top_k=5)

    said = chat("hello", "far too long " * 200, "again")
    assert said.stdout == chat("hello", "again").stdout
    assert not said.stdout.endswith(chat("again").stdout)
    assert "forgotten" not in said.stderr
    assert said.stderr.count("decoding is greedy") == 1


def test_a_chat_that_cannot_write_says_why(overspill, talker):
    full = ["sh", "-c", 'exec "$@" >/dev/full', "sh"]
    said = overspill("chat", talker, input="hello", max_new_tokens=9, wrapper=full, status=1)
    assert "cannot write standard output: No space left on device" in said.stderr


def test_ctrl_c_stops_the_reply_and_not_the_chat(overspill, talker, tmp_path):
    folder = models.copy(talker, tmp_path / "model", max_position_embeddings=100_000)
    ours, theirs = pty.openpty()
    line = overspill.line("chat", folder, max_new_tokens=90_000, ignore_eos=True)
    chat = subprocess.Popen(
        line, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL, env=overspill.environment()
    )

    def read_until(enough):
        seen = b""
        while not enough(seen):
            assert select.select([ours], [], [], PATIENCE_SECONDS)[0], seen
            seen += os.read(ours, 4096)

    try:
        read_until(lambda seen: seen.endswith(b"> "))
        for typed in (b"hello\r", b"\x1b[A\r"):  # the second is the first again, from the history
            os.write(ours, typed)
            read_until(lambda seen: len(seen) > 200)
            chat.send_signal(signal.SIGINT)
            read_until(lambda seen: seen.endswith(b"\n> "))
        os.write(ours, b"/exit\r")
        assert chat.wait() == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
