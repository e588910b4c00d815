"""OpenAI's API through its own client, beside transformers and `generate`."""

import json
from concurrent.futures import ThreadPoolExecutor

import chats
import models
import openai
import pydantic
import pytest
import serving
import torch
import transformers
from chats import says
from command import json_lines
from serving import Server

pytestmark = pytest.mark.quick
QUESTION = [says("user", "Rain tomorrow?")]
FREE = {"temperature": 1.5, "ignore_eos": True, "max_tokens": 24}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return serving.talker(tmp_path_factory.mktemp("served") / "model")


@pytest.fixture(scope="module")
def server(overspill, folder):
    with Server(overspill, folder, batch_size=4) as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def reference_logprobs(folder, ids):
    with torch.no_grad():
        return models.load(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)


# ---- Answers


def test_a_chat_is_what_transformers_writes(server, folder, tokenizer):
    messages = [says("system", "Be brief."), *QUESTION]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    whole = models.load(folder).generate(torch.tensor([ids]), max_new_tokens=9, do_sample=False)[0]
    expected = reference_logprobs(folder, whole.tolist())[len(ids) - 1 : -1].topk(3)

    answer = server.chat(messages, max_completion_tokens=9, logprobs=True, top_logprobs=3)
    (choice,) = answer.choices
    assert choice.message.content == tokenizer.decode(whole[len(ids) :], skip_special_tokens=True)
    assert (choice.finish_reason, answer.object) == ("length", "chat.completion")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 9)
    listed = [[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(listed), expected.values, atol=1e-4, rtol=0)
    spelled = bytes(byte for each in choice.logprobs.content for byte in each.bytes)
    assert spelled.decode(errors="replace") == tokenizer.decode(whole[len(ids) :])


def test_settings_mean_what_they_do_in_a_row(overspill, server, folder):
    fields = FREE | {"seed": 7, "top_p": 0.9, "frequency_penalty": 0.7, "presence_penalty": -0.3}
    fields |= {"logit_bias": {"65": 3}, "stop": ["AA"], "prompt": "Once"}
    (row,) = overspill("generate", folder, "--input", "-", input=json_lines([fields])).rows
    (choice,) = server.complete(**fields, logprobs=0).choices
    assert (choice.text, choice.finish_reason) == (row["generated_text"], row["finish_reason"])
    assert choice.logprobs.token_logprobs == row["logprobs"]


def test_a_stream_adds_up_to_the_whole_answer(server):
    fields = FREE | {"seed": 1, "n": 3, "logprobs": True, "stop": "e"}
    whole = server.chat(QUESTION, **fields)
    *chunks, last = server.chat(
        QUESTION, **fields, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [each.delta.role for each in own[:2]] == ["assistant", None]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own[-2:]] == [None, choice.finish_reason]
        listed = [entry for each in own if each.logprobs for entry in each.logprobs.content]
        assert listed == choice.logprobs.content


def test_only_a_seed_repeats_an_answer(server):
    def texts(**seed):
        return {server.complete(prompt="a", **FREE, **seed).choices[0].text for _ in range(3)}

    assert (len(texts()), len(texts(seed=None)), len(texts(seed=5))) == (3, 3, 1)


def test_a_field_for_sampling_turns_it_on(server):
    """The model is greedy by default."""

    def texts(**fields):
        choices = server.complete(prompt="a", max_tokens=24, seed=2, **fields).choices
        return [choice.text for choice in choices]

    for fields in ({"n": 3}, {"top_p": 0.9}, {"top_k": 9}, {"min_p": 0.01}):
        assert texts(**fields) == texts(**fields, temperature=1) != texts(**fields, temperature=0)
    assert texts(top_p=1, n=1) == texts(temperature=0)


def test_a_stop_string_is_the_text_that_it_is(server):
    fields = FREE | {"prompt": "a", "seed": 0, "logit_bias": {"65": 100}}
    letter = server.complete(**fields).choices[0].text[0]
    assert server.complete(**fields, stop=f'["{letter}"]').choices[0].text == letter * 24
    assert server.complete(**fields, stop=[letter]).choices[0].text == ""


def test_without_a_limit_it_runs_to_the_end_of_the_context(server):
    answer = server.complete(prompt=[5] * 600, ignore_eos=True)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (1024, "length")


@pytest.mark.parametrize("new_tokens", [0, 1])
def test_an_echo_scores_prompts_as_lm_eval_sends_them(server, folder, new_tokens):
    prompts = [row["input_ids"] for row in models.rows([300, 1, 2, 70, 300], vocabulary=256)]
    prompts[4][:200] = prompts[0][:200]  # its pages are cached, but not their logits
    fields = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": new_tokens, "seed": 1234}
    answer = server.complete(prompt=prompts, **fields)
    assert answer.usage.completion_tokens == new_tokens * len(prompts)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        expected, listed = reference_logprobs(folder, ids), choice.logprobs
        assert len(listed.tokens) == len(listed.text_offset) == len(ids) + new_tokens
        assert listed.token_logprobs[0] is listed.top_logprobs[0] is None
        own = [expected[i, token].item() for i, token in enumerate(ids[1:])]
        best = expected.max(-1).values.tolist()[: len(ids) - 1 + new_tokens]
        assert listed.token_logprobs[1:] == pytest.approx(own + best[len(own) :], abs=1e-4)
        assert [max(top.values()) for top in listed.top_logprobs[1:]] == pytest.approx(
            best, abs=1e-4
        )


def test_an_echo_begins_the_text_and_its_offsets(server):
    fields = {"prompt": "né<s>x", "max_tokens": 2, "logit_bias": {"65": 100}, "logprobs": 0}
    rest = server.complete(**fields).choices[0].text
    (choice,) = server.complete(**fields, echo=True).choices
    assert choice.text == "né<s>x" + rest
    assert choice.logprobs.tokens[:5] == ["n", r"bytes:\xc3", r"bytes:\xa9", "<s>", "x"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 5, 6, 7]
    chunks = server.complete(**fields, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


@pytest.mark.parametrize(
    ("messages", "fields", "same_as", "variables"),
    [
        ([says("user", chats.parts("Rain ", "tomorrow?"))], {}, QUESTION, {}),
        ([*QUESTION, says("assistant", "No.", refusal=None, tool_calls=None)], {}, None, {}),
        ([says("developer", "Be brief."), *QUESTION], {}, [chats.SYSTEM, *QUESTION], {}),
        (QUESTION, {"chat_template_kwargs": {"mood": "Well,"}}, None, {"mood": "Well,"}),
        (QUESTION, {"reasoning_effort": "low"}, None, {"reasoning_effort": "low"}),
        (QUESTION, {"user": "me", "store": True, "audio": None, "modalities": ["text"]}, None, {}),
    ],
)
def test_the_model_sees_the_prompt_of_transformers(
    server, tokenizer, messages, fields, same_as, variables
):
    ids = tokenizer.apply_chat_template(
        same_as or messages, add_generation_prompt=True, **variables
    )
    expected = (
        server.complete(prompt=ids["input_ids"], max_tokens=3, logprobs=0).choices[0].logprobs
    )
    (choice,) = server.chat(messages, max_tokens=3, logprobs=True, **fields).choices
    assert [each.logprob for each in choice.logprobs.content] == expected.token_logprobs


class Verdict(pydantic.BaseModel):
    wet: bool
    days: list[bool] | None


def test_a_schema_gives_what_pydantic_parses(server):
    answer = server.client.chat.completions.parse(
        model=server.model, messages=QUESTION, response_format=Verdict, n=4, temperature=1, seed=0
    )
    assert all(isinstance(choice.message.parsed, Verdict) for choice in answer.choices)


# ---- Refusals


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("n", 0), ("n", "2"), ("best_of", 3), ("stream", "yes"), ("stream_options", 1)],
        *[("temperature", -1), ("temperature", "hot"), ("max_tokens", 0), ("stop", 7)],
        *[("logit_bias", {"9999": 1}), ("top_logprobs", 2), ("logprobs", 3), ("seed", 1.5)],
        *[("messages", []), ("messages", "Hi"), ("messages", [says("judge", "Hi")])],
        ("messages", [says("user", [{"type": "image_url", "image_url": {"url": "file:///x"}}])]),
        *[("tools", {}), ("tool_choice", "required"), ("functions", [{"name": "f"}])],
        *[("reasoning_effort", "extreme"), ("modalities", ["audio"]), ("echo", True)],
        *[("chat_template", "{{ 1 }}"), ("adapter", "/tmp"), ("input_ids", [1]), ("prompt", "a")],
        ("response_format", {"type": "grammar"}),
        *[("temperature", ""), ("temperature", float("nan")), ("logit_bias", '{"1": 1}')],
        *[("tools", [each]) for each in (1, {"type": "web_search"}, {"type": "mcp", "name": "f"})],
        *[("documents", ["Dry."]), ("documents", [{"title": "Today", "text": "Dry."}])],
    ],
)
def test_a_field_that_is_not_obeyed_is_refused_by_name(server, field, value):
    body = {"messages": QUESTION, "max_tokens": 1} | {field: value}
    status, _, answer = server.send("POST", "/v1/chat/completions", body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert answer["error"]["param"] == field


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"prompt": "a", "suffix": "z"}, "suffix"),
        ({"prompt": "a", "logprobs": True}, "logprobs"),
        *[({"prompt": each}, "prompt") for each in (None, [], [1, "a"], [[]], [264], [-1], {}, 5)],
        ({"prompt": [1.5]}, "prompt"),
    ],
)
def test_so_is_one_of_a_text_completion(server, fields, field):
    status, _, answer = server.send("POST", "/v1/completions", fields | {"stream": True})
    assert (status, answer["error"]["param"]) == (400, field)


def test_a_number_may_have_a_point_but_no_quotes(server):
    whole, pointed = (server.complete(prompt=[n, n], max_tokens=n).choices for n in (5, 5.0))
    assert pointed == whole
    answer = server.send("POST", "/v1/completions", {"prompt": "a", "n": "2"})[2]
    assert answer["error"]["message"].startswith('"n" is "2", but must be')


def test_errors_are_those_that_the_client_knows(server):
    with pytest.raises(openai.NotFoundError) as caught:
        server.complete(prompt="a", model="../other")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as caught:
        server.complete(prompt="a" * 1025)
    assert caught.value.code == "context_length_exceeded"
    for body in (b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "a"', b"[" * 999):
        assert server.send("POST", "/v1/completions", body)[0] == 400
    assert [each.id for each in server.client.models.list()] == [server.model]


def test_a_request_that_fails_midway_ends_alone(server):
    """With three tokens to choose from and no pair twice, there is soon nothing left."""
    narrow = {"suppress_tokens": list(range(3, 264)), "no_repeat_ngram_size": 2}
    with server.complete(prompt="b", **FREE | {"max_tokens": 900}, stream=True) as other:
        next(other)
        with pytest.raises(openai.APIError, match="no token"):
            list(server.complete(prompt="a", **narrow, stream=True))
        assert [chunk.choices[0].finish_reason for chunk in other][-1] == "length"


# ---- Company


def crowd_member(index):
    ids = models.rows([40 + index * 53 % 400], seed=index % 5, vocabulary=256)[0]["input_ids"]
    fields = {"prompt": ids, "seed": index, "n": 1 + index % 3 // 2, "echo": index % 4 == 1}
    return FREE | fields | {"max_tokens": 30 + index * 17 % 200, "logprobs": 0}


def test_an_answer_is_the_same_in_a_crowd_that_the_cache_cannot_hold(overspill, server, folder):
    requests = [crowd_member(index) for index in range(16)]
    alone = [server.complete(**fields).choices for fields in requests]
    with Server(overspill, folder, cache_tokens=1024) as small, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda fields: small.complete(**fields).choices, requests)) == alone


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_conversation_outlives_others_on_disk(overspill, tmp_path, family):
    folder = serving.talker(tmp_path / "model", family)
    first = models.rows([333], vocabulary=256)[0]["input_ids"]
    fields = {"max_tokens": 150, "ignore_eos": True, "temperature": 1, "seed": 1}
    (row,) = overspill(
        "generate", folder, "--input", "-", input=json_lines([fields | {"input_ids": first}])
    ).rows
    second = [*first, *row["token_ids"], 9, 9, 9]
    (expected,) = overspill(
        "generate", folder, "--input", "-", input=json_lines([fields | {"input_ids": second}])
    ).rows

    report = tmp_path / "report.json"
    overspill("serve", folder, dry_run=True, report=report)
    least = json.loads(report.read_text())["minimum_memory_bytes"]
    with Server(overspill, folder, memory=least + (1 << 20), report=report) as server:
        assert (
            server.complete(prompt=first, **fields).usage.prompt_tokens_details.cached_tokens == 0
        )
        others = [row["input_ids"] for row in models.rows([900] * 8, seed=1, vocabulary=256)]
        server.complete(prompt=others, max_tokens=1)
        answer = server.complete(prompt=second, **fields, logprobs=0)
    assert answer.usage.prompt_tokens_details.cached_tokens == (333 + 149) // 64 * 64
    assert answer.choices[0].logprobs.token_logprobs == expected["logprobs"]
    assert json.loads(report.read_text())["disk_written_bytes"] > 0


# ---- Tool calls and reasoning

CALL = '\n{"name": "forecast", "arguments": {"town": "Århus"}}\n'
SCRIPT = [
    ("\n", "<think>"),
    ("<think>", "\nLook it up.\n"),
    ("\nLook it up.\n", "</think>"),
    ("</think>", "\n\nChecking.\n"),
    ("\n\nChecking.\n", "<tool_call>"),
    ("<tool_call>", CALL),
    (CALL, "</tool_call>"),
    ("</tool_call>", "<tool_call>"),
    ("</tool_call>", "</s>"),  # once the penalty has counted two calls
]
CALLING = {"tools": chats.TOOLS, "frequency_penalty": 2}


@pytest.fixture(scope="module")
def caller(overspill, tmp_path_factory):
    folder = serving.reciter(tmp_path_factory.mktemp("caller"), chats.TEMPLATES["qwen3"], SCRIPT)
    with Server(overspill, folder) as running:
        yield running


def test_calls_and_reasoning_come_apart(caller):
    (choice,) = caller.chat(QUESTION, **CALLING).choices
    with caller.client.chat.completions.stream(
        model=caller.model, messages=QUESTION, **CALLING
    ) as stream:
        (streamed,) = stream.get_final_completion().choices
    for each in (choice, streamed):
        message = each.message
        assert (message.reasoning_content.strip(), message.content) == ("Look it up.", "Checking.")
        assert (each.finish_reason, len({call.id for call in message.tool_calls})) == (
            "tool_calls",
            2,
        )
        for call in message.tool_calls:
            assert (call.function.name, json.loads(call.function.arguments)) == (
                "forecast",
                {"town": "Århus"},
            )

    (single,) = caller.chat(QUESTION, **CALLING, parallel_tool_calls=False).choices
    assert (len(single.message.tool_calls), single.finish_reason) == (1, "tool_calls")
    (none,) = caller.chat(QUESTION, **CALLING, tool_choice="none").choices
    assert (none.message.tool_calls, none.finish_reason) == (None, "stop")


def test_a_call_goes_back_as_the_client_got_it(caller):
    message = caller.chat(QUESTION, **CALLING, parallel_tool_calls=False).choices[0].message
    result = says("tool", "Dry.", tool_call_id=message.tool_calls[0].id)
    sent = caller.chat(
        [*QUESTION, message, result], **CALLING, max_tokens=1, reasoning_effort="none"
    )
    given = message.model_dump(exclude_none=True)
    given["tool_calls"] = [chats.call("forecast", town="Århus")]
    expected = transformers.AutoTokenizer.from_pretrained(caller.model).apply_chat_template(
        [*QUESTION, given, result], chats.TOOLS, add_generation_prompt=True, enable_thinking=False
    )
    assert sent.usage.prompt_tokens == len(expected["input_ids"])
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        caller.chat(QUESTION, reasoning_effort="high")


def test_a_named_tool_is_called(caller):
    named = {"type": "function", "function": {"name": "clock"}}
    tools = [chats.function("clock", "The time", ["utc"], utc={"type": "boolean"})]
    tools[0]["function"]["parameters"]["additionalProperties"] = False
    (choice,) = caller.chat(
        QUESTION, tools=tools, tool_choice=named, reasoning_effort="none"
    ).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, list(json.loads(call.function.arguments))) == ("clock", ["utc"])


class Forecast(pydantic.BaseModel):
    wet: bool


def test_a_strict_tool_gets_valid_arguments_where_the_model_chooses_to_call(caller):
    """Left to itself, the model gives a town."""
    tools = [openai.pydantic_function_tool(Forecast, name="forecast")]
    (choice,) = caller.client.chat.completions.parse(
        model=caller.model, messages=QUESTION, tools=tools, parallel_tool_calls=False
    ).choices
    assert (choice.message.content, choice.finish_reason) == ("Checking.", "tool_calls")
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Forecast)

    tools[0]["function"]["parameters"]["minProperties"] = 1
    with pytest.raises(openai.BadRequestError, match="minProperties") as caught:
        caller.chat(QUESTION, tools=tools)
    assert caught.value.param == "tools"


# ---- Batch files


def batch_line(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body}


BATCH = [
    batch_line("chat", "/v1/chat/completions", messages=QUESTION, n=2, seed=3, **FREE),
    batch_line("echo", "/v1/completions", prompt=["a", "bc"], echo=True, logprobs=2, max_tokens=1),
    batch_line("unlimited", "/v1/completions", prompt=[5] * 700, ignore_eos=True),
    batch_line("refused", "/v1/completions", prompt="a", suffix="z"),
    batch_line("embedding", "/v1/embeddings", input="a"),
    *[batch_line(f"free-{i}", "/v1/completions", prompt="a", **FREE) for i in range(3)],
]


def test_a_batch_file_gets_the_answers_of_the_server(overspill, server, folder):
    done = overspill("generate", folder, "--input", "-", input=json_lines(BATCH), status=1)
    assert "2 requests were refused; the first: -:4:" in done.stderr
    assert [row["custom_id"] for row in done.rows] == [line["custom_id"] for line in BATCH]
    for line, row in zip(BATCH[:5], done.rows, strict=False):
        status, _, answer = server.send("POST", line["url"], line["body"] | {"model": None})
        assert (row["response"]["status_code"], row["error"]) == (status, None)
        assert row["response"]["body"].get("choices") == answer.get("choices")
    assert len({row["response"]["body"]["choices"][0]["text"] for row in done.rows[5:]}) == 3


def test_a_batch_file_resumes_to_the_same_bytes(paced, folder, tmp_path):
    rows = models.write_rows(tmp_path / "batch.jsonl", [*BATCH[:2], *BATCH[5:]])
    whole, cut = tmp_path / "whole.jsonl", tmp_path / "cut.jsonl"
    paced("generate", folder, "--input", rows, output=whole)
    lines = whole.read_bytes().splitlines(keepends=True)
    cut.write_bytes(b"".join(lines[:3]) + lines[3][:-30])
    assert "--resume" in paced("generate", folder, "--input", rows, output=cut, status=1).stderr
    paced("generate", folder, "--input", rows, output=cut, resume=True, batch_size=1)
    assert cut.read_bytes() == whole.read_bytes()

    cut.write_bytes(b"".join(lines[:3]))
    other = paced("generate", folder, "--input", rows, output=cut, resume=True, seed=1, status=1)
    assert "cannot resume" in other.stderr


def test_a_long_answer_in_a_batch_file_holds_no_others_up(paced, folder, tmp_path):
    rows = [
        batch_line(
            str(i), "/v1/completions", prompt=[i], max_tokens=1 if i % 50 else 50, ignore_eos=True
        )
        for i in range(200)
    ]
    words, report = ["generate", folder, "--input", "-", "--draft", "none"], tmp_path / "report"
    paced(*words, input=json_lines(rows), batch_size=4, report=report)
    assert json.loads(report.read_text())["passes"] <= (196 + 4 * 50) / 4 + 50
    rows[20] = BATCH[3]  # which is refused
    few, together = (paced(*words, input=json_lines(rows), batch_size=n, status=1) for n in (4, 99))
    assert few.stdout == together.stdout
    assert len(few.rows) == len(rows)
    assert "-:21:" in few.stderr


def test_a_model_that_does_not_reason_takes_no_effort(overspill, tmp_path):
    folder = serving.talker(tmp_path / "model")
    chats.write_tokenizer(folder, chats.INDEXED)
    lines = [
        batch_line(each, "/v1/chat/completions", messages=QUESTION, reasoning_effort=each, **FREE)
        for each in ("none", "low")
    ]
    rows = overspill("generate", folder, "--input", "-", input=json_lines(lines), status=1).rows
    assert [row["response"]["status_code"] for row in rows] == [200, 400]


def test_a_batch_file_holds_nothing_else(overspill, folder):
    for rows in ([BATCH[0], {"prompt": "a"}], [{"prompt": "a"}, BATCH[0]]):
        done = overspill("generate", folder, "--input", "-", input=json_lines(rows), status=1)
        assert (":2: " in done.stderr, "batch file" in done.stderr, done.rows) == (True, True, [])
