"""What reaches the model from a keyboard, a pipe or --prompt, and a terminal from the model."""

import itertools
import json
import re
import signal
import subprocess

import models
import pytest
import serving
import torch
import transformers
from chats import says
from command import ROOT, json_lines
from terminal import Terminal
from vocabularies import byte_tokenizer

# Sampling is keyed by every token of the prompt, so a reply tells which prompt the model saw.
TELLING = {"max_new_tokens": 12, "temperature": 5, "top_k": 0, "ignore_eos": True}
ANSWERED = b"context.)\r\n> "
PASTED = "def f():\n\treturn 'naïve\u00a0猫'\n\n/exit\n" + "long " * 900 + "end"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return serving.talker(tmp_path_factory.mktemp("chat") / "model", max_position_embeddings=131072)


@pytest.fixture
def replies(overspill, talker):
    """What a chat prints if exactly these are its messages."""

    def run(*texts):
        messages = []
        for text in texts:
            messages.append(says("user", text))
            row = json.dumps({"messages": messages})
            (answer,) = overspill("generate", talker, "--input", "-", input=row, **TELLING).rows
            messages.append(says("assistant", answer["generated_text"]))
        return "".join(each["content"] + "\n" for each in messages[1::2]).encode()

    return run


@pytest.fixture
def terminal(overspill, talker, tmp_path):
    """A chat that waits for its first message. Its replies go to the file `printed`."""
    with (
        (tmp_path / "printed").open("wb") as printed,
        Terminal(overspill, "chat", talker, stdout=printed, memory="64MiB", **TELLING) as chat,
    ):
        chat.type(b"", until=b"> ")
        yield chat


def printed_by(terminal, tmp_path):
    terminal.type(b"\x04")
    assert terminal.finish() == 0
    return (tmp_path / "printed").read_bytes()


def piped(overspill, folder, data, **flags):
    line = overspill.line("chat", folder, **flags)
    done = subprocess.run(
        line, input=data, capture_output=True, env=overspill.environment(), check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr.decode()


# ---- Replies


def reciter(folder, reply, marks):
    """A model that recites `reply` and then the tokenizer's EOS, which no config of its lists. It
    goes by position, so it loses its place if a conversation outgrows six bytes."""
    template = (
        "{% set all = messages|map(attribute='content')|join %}{{ all ~ '.' * (6 - all|length) }}"
    )
    words = byte_tokenizer()
    words.add_special_tokens(["</s>", *marks])
    ids = words.encode(f"{reply}</s>").ids
    model = models.build("gpt2", vocab_size=words.get_vocab_size(), tie_word_embeddings=False)
    for name, parameter in model.named_parameters():
        parameter.data.fill_(name.endswith("ln_f.weight"))
    for position, token in enumerate(ids, 5):
        model.transformer.wpe.weight.data[position, position] = 1
        model.lm_head.weight.data[token, position] = 1
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        (
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            "Hm\n\nYes",
        ),
        ("<|channel|>final<|message|>Yes", "Yes"),
        ("<|channel>thought\nHé<channel|>Yes", "thought\nHé\n\nYes"),
        ("[THINK]Hm[/THINK]Yes", "Hm\n\nYes"),
        ("Y<|end|>es", "Yes"),
    ],
)
def test_reasoning_is_shown_apart_and_not_kept(overspill, tmp_path, reply, shown):
    folder = reciter(tmp_path, reply, re.findall(r"<.*?>|\[.*?\]", reply))
    printed, _ = piped(overspill, folder, b"a\nb\n", max_new_tokens=60)
    assert printed.decode() == f"{shown}\n" * 2


# ---- --prompt, and rows that hold their answer


def template_ids(folder, messages, **how):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, return_dict=False, **how)


def generated(overspill, folder, rows, **flags):
    return overspill("generate", folder, "--input", "-", input=json_lines(rows), **TELLING | flags)


def test_a_prompt_goes_through_the_template_unless_raw_or_marked(overspill, talker):
    marked = "<|user|>Hi</s><|assistant|>Well,"
    as_message = template_ids(talker, [says("user", "Hi")], add_generation_prompt=True)
    as_text = transformers.AutoTokenizer.from_pretrained(talker)(["Hi", marked]).input_ids
    rows = [{"input_ids": ids} for ids in (as_message, *as_text)]
    templated, plain, own = (
        row["generated_text"] for row in generated(overspill, talker, rows).rows
    )
    assert templated != plain
    words = ["generate", talker, "--prompt", "Hi", "--prompt", marked]
    assert overspill(*words, **TELLING).stdout == f"{templated}\n{own}\n"
    assert overspill(*words, raw=True, **TELLING).stdout == f"{plain}\n{own}\n"
    assert generated(overspill, talker, [{"prompt": "Hi"}]).rows[0]["generated_text"] == plain


def test_a_prompt_that_is_not_text_is_named(overspill, talker):
    said = overspill("generate", talker, prompt="é caf\udce9", status=1).stderr
    assert "--prompt is not UTF-8 text: é caf\\xe9" in said


def test_a_final_answer_is_hidden_unless_it_is_to_be_continued(overspill, open_engine, talker):
    talks = [[says("user", f"Is it {i}?"), says("assistant", "It is")] for i in range(3)]
    rows = [{"messages": talk, "id": i} for i, talk in enumerate(talks)]
    asked = [template_ids(talker, talk[:1], add_generation_prompt=True) for talk in talks]
    continued = [template_ids(talker, talk, continue_final_message=True) for talk in talks]
    engine = open_engine(talker, dtype="f32")
    for prompts, flags in [(asked, {}), (continued, {"continue_final_message": True})]:
        expected = generated(overspill, talker, [{"input_ids": ids} for ids in prompts]).rows
        result = generated(overspill, talker, rows, **flags)
        for outputs in (result.rows, engine.generate(rows, **TELLING | flags)):
            assert [row["token_ids"] for row in outputs] == [row["token_ids"] for row in expected]
            assert [row["messages"] for row in outputs] == talks
        assert result.stderr.count("3 of the 3 rows end in the assistant's answer") == (not flags)


def test_the_example_scores_answers(overspill, python, talker, tmp_path):
    question = says("user", "Hi")
    greedy = {"max_new_tokens": 64, "input": json_lines([{"messages": [question]}])}
    (own,) = overspill("generate", talker, "--input", "-", **greedy).rows
    answers = [own["generated_text"], "No", "Never"]
    rows = [{"messages": [question, says("assistant", answer)]} for answer in answers]
    files = [models.write_rows(tmp_path / "test.jsonl", rows), tmp_path / "results.jsonl"]
    printed = python(ROOT / "examples/score_answers.py", talker, *files).stdout
    assert printed == "1 of 3 answers are right\n"


# ---- Messages


@pytest.mark.parametrize("line_break", ["\r", "\n", "\r\n"])
@pytest.mark.parametrize("marks", ["\x1b[200~{}\x1b[201~", "{}"], ids=["bracketed", "bare"])
def test_a_paste_is_one_message(terminal, replies, tmp_path, marks, line_break):
    terminal.type(b"See: " + marks.format(PASTED.replace("\n", line_break)).encode())
    terminal.type(b"!!\x7f\r", until=ANSWERED)
    terminal.type(b"Well?\r", until=ANSWERED)
    assert printed_by(terminal, tmp_path) == replies(f"See: {PASTED}!", "Well?")


def test_pasted_control_characters_edit_nothing(terminal, replies, tmp_path):
    terminal.type(b"\x1b[200~a\x15b\x7fc\x1b[Ad\x04\xff\n\x1b[201~\r", until=ANSWERED)
    assert printed_by(terminal, tmp_path) == replies("a\x15b\x7fc\x1b[Ad\x04\ufffd\n")


def test_keys_edit_recall_and_drop_a_message(terminal, replies, tmp_path):
    terminal.type(b"\x1b[200~never\nsent\x1b[201~", until=b"sent")
    terminal.type(b"\x03", until=b"> ")
    terminal.type(b"ac\x1b[Db\r", until=ANSWERED)
    terminal.type(b"\x1b[A\r", until=ANSWERED)
    assert printed_by(terminal, tmp_path) == replies("abc", "abc")


def test_an_interrupt_counts_whenever_it_comes(terminal, replies, tmp_path):
    # After a pasted line break, the editor is busy with what may follow, not waiting for a key.
    terminal.type(b"\x1b[200~never\n", until=(b"never", b"| "))
    terminal.type(b"\x03", until=b"> ")
    terminal.type(b"Hi\r", until=ANSWERED)
    assert printed_by(terminal, tmp_path) == replies("Hi")


def test_a_huge_paste_is_left_out_whole(terminal, replies, tmp_path):
    terminal.type(b"\x1b[200~" + b"some words\r" * 50_000 + b"\x1b[201~\r", until=b" bytes\r\n> ")
    terminal.type(b"Hi\r", until=ANSWERED)
    assert printed_by(terminal, tmp_path) == replies("Hi")


@pytest.mark.parametrize("ending", [None, signal.SIGTERM])
def test_the_terminal_is_left_as_it_was(terminal, ending):
    assert terminal.modes() != terminal.first_modes
    if ending:
        terminal.process.send_signal(ending)
    else:
        terminal.type(b"/exit\r")
    assert terminal.finish() == (-ending if ending else 0)
    assert terminal.modes() == terminal.first_modes
    assert re.findall(rb"\x1b\[\?2004(.)", terminal.seen) == [b"h", b"l"]


def test_commands_are_obeyed_and_all_else_is_said(overspill, talker, replies):
    typed = b"/help\n/no_think\n/etc/hosts?\n /clear \nHi\n/exit now\n/exit\nunread\n"
    printed, said = piped(overspill, talker, typed, **TELLING)
    assert printed == replies("/no_think", "/etc/hosts?") + replies("Hi", "/exit now")
    assert all(f"\n{command} " in "\n" + said for command in ("/clear", "/exit", "/help"))
    assert said.count("no command") == 1


def test_any_bytes_are_a_message(overspill, talker, replies):
    typed = b'\xef\xbb\xbfcaf\xe9 \xe7\x8c\r\n\0"a\\\0b\rlast\xe7'
    printed, said = piped(overspill, talker, typed, **TELLING)
    assert printed == replies("caf\ufffd \ufffd\ufffd", '\0"a\\\0b', "last\ufffd")
    assert said.count("not UTF-8") == 2


# ---- The budget


def least_budget(overspill, talker, **flags):
    said = overspill("chat", talker, memory="1MiB", status=1, **flags).stderr
    return int(re.search(r"needs (\d+) bytes", said)[1])


@pytest.mark.memory
def test_a_huge_line_is_left_out_within_the_budget(overspill, talker, replies):
    least = least_budget(overspill, talker, **TELLING)
    lines = ["Hi", "word " * 6_000_000, "\x01" * 60_000, "w" * 60_000, "Well?"]
    result = overspill("chat", talker, input="\n".join(lines), memory=least, **TELLING)
    assert result.stdout.encode() == replies("Hi", "Well?")
    assert result.stderr.count("Your message is left out") == 3
    assert result.peak_bytes <= least


@pytest.mark.memory
def test_a_long_talk_goes_on_in_the_least_budget(overspill, talker):
    least = least_budget(overspill, talker, max_new_tokens=2)
    # Each character takes six bytes of the conversation, and only one token's time.
    flags = {"input": ("\x01" * 2400 + "\n") * 6, "max_new_tokens": 2}
    overspill("chat", talker, memory=least - 1, status=1, **flags)
    result = overspill("chat", talker, memory=least, ignore_eos=True, **flags)
    assert result.stderr.count("cut short") == 6
    assert "forgotten the oldest" in result.stderr
    assert result.stderr.count("Plan to") == 1
    assert result.peak_bytes <= least


def test_ranks_go_on_past_a_message_that_the_budget_refuses(on, talker, replies):
    least = least_budget(on(2), talker, **TELLING)
    result = on(2)("chat", talker, input=f"Hi\n{'w' * 60_000}\nWell?\n", memory=least, **TELLING)
    assert result.stdout.encode() == replies("Hi", "Well?")


# ---- Escape sequences

MISCHIEF = "A\x1b]0;x\x07\u009b2J\r\x08\x7fé\t"
SHOWN = rb"A\x1b]0;x\x07\u009b2J\x08\u007f" + "é\t".encode()


@pytest.fixture(scope="module")
def vandal(talker, tmp_path_factory):
    """Says MISCHIEF, a byte at a time: each token chooses the next, and no block adds anything."""
    folder = models.copy(talker, tmp_path_factory.mktemp("vandal") / "model")
    model, tokenizer = models.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("<|assistant|>" + MISCHIEF).input_ids
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        model.model.norm.weight.fill_(1)
        for place, (token, following) in enumerate(itertools.pairwise(ids)):
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[following, place] = 1
    model.save_pretrained(folder)
    return folder, {"max_new_tokens": len(ids) - 1, "ignore_eos": True}


@pytest.mark.parametrize("job", ["prompt", "rows", "device", "chat"])
def test_a_models_escape_sequences_never_reach_a_terminal(overspill, vandal, tmp_path, job):
    folder, flags = vandal
    rows = models.write_rows(tmp_path / "rows.jsonl", [{"messages": [says("user", "Hi")]}])
    words = {
        "prompt": ["generate", folder, "--prompt", "Hi"],
        "rows": ["generate", folder, "--input", rows],
        "device": ["generate", folder, "--prompt", "Hi", "--output", "/dev/tty"],
        "chat": ["chat", folder],
    }[job]
    with Terminal(overspill, *words, **flags) as terminal:
        if job == "chat":
            terminal.type(b"", until=b"> ")
            terminal.type(b"Hi\r", until=ANSWERED)
            terminal.type(b"\x04")
        assert terminal.finish() == 0
    assert not re.search(rb"\x1b\]|[\x07\x08\x7f]|\xc2[\x80-\x9f]", terminal.seen)
    if job == "rows":
        row = re.search(rb'\{"messages.*', terminal.seen)[0]
        assert json.loads(row)["generated_text"] == MISCHIEF
    else:
        assert SHOWN in terminal.seen


def test_a_pipe_gets_the_text_unchanged(overspill, on, vandal):
    folder, flags = vandal
    assert overspill("chat", folder, input="Hi", **flags).stdout == MISCHIEF + "\n"
    for command in (overspill, on(2)):  # mpirun gives its ranks a pty
        assert command("generate", folder, prompt="Hi", **flags).stdout == MISCHIEF + "\n"
