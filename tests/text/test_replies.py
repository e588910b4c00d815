"""A reply's reasoning, content and tool calls, against transformers' parser and real templates."""

import enum
import functools
import itertools
import json
import re

import chats
import models
import pydantic
import pytest
import transformers
from chats import says
from command import Command, json_lines
from tokenizers import AddedToken
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from trl import chat_template_utils
from vocabularies import byte_tokenizer

FALLBACKS = {types[0]: template for types, template in _RESPONSE_TEMPLATE_FALLBACKS.items()}
SPECIAL = re.compile(r'<[|｜][\w▁"/]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]')
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TOOLS = [
    chats.function(
        "forecast",
        "The weather",
        ["town"],
        town={"type": "string", "description": "Where"},
        code={"type": "string", "description": "Of the post"},
        days={"type": "array", "items": {"type": "integer"}, "description": "Offsets"},
        km={"type": "number", "description": "Radius"},
        dry={"type": "boolean", "description": "Only"},
    ),
    chats.function("clock", "The time", []),
]
FORECAST = chats.call("forecast", town='År "h",s', code="8000", days=[1, 2], km=0.5, dry=True)
ASKED = {"messages": [chats.QUESTION], "tools": TOOLS}


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    @functools.cache
    def make(name, extra="", own="null"):
        template, model = chats.TEMPLATES.get(name, name), byte_tokenizer()
        model.add_special_tokens(["<s>", "</s>", *sorted(set(SPECIAL.findall(template + extra)))])
        model.add_tokens([AddedToken(mark, normalized=False) for mark in ADDED if mark in template])
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=model, bos_token="<s>", eos_token="</s>", chat_template=template
        )
        tokenizer.folder = tmp_path_factory.mktemp("words")
        tokenizer.save_pretrained(tokenizer.folder)
        config = tokenizer.folder / "tokenizer_config.json"
        models.edit_json(config, response_template=json.loads(own))
        return tokenizer

    return make


@pytest.fixture(scope="module")
def parse(build, overspill):
    def run(tokenizer, replies, **row):
        rows = [
            ASKED | row | {"folder": str(tokenizer.folder), "forced": ids_of(tokenizer, reply)}
            for reply in replies
        ]
        return Command(build / "tests/drive_replies", overspill.cache)(input=json_lines(rows)).rows

    return run


def ids_of(tokenizer, reply):
    return tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply


def essence(message):
    reasoning = message.get("reasoning_content") or message.get("thinking") or ""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message.get("content", ""), reasoning, calls


def found(row):
    return essence(row["generated_message"])


def written(tokenizer, message, **variables):
    """The prompt, and the reply that the template spells after it."""
    render = functools.partial(
        tokenizer.apply_chat_template, tools=TOOLS, tokenize=False, **variables
    )
    prompt = render([chats.QUESTION], add_generation_prompt=True)
    whole = render([chats.QUESTION, message])
    assert whole.startswith(prompt)
    return prompt, whole[len(prompt) :]


def thinks(**more):
    return says("assistant", reasoning_content="Look\nup.", thinking="Look\nup.", **more)


ANSWER, THOUGHT = says("assistant", "No <b> rain, 世界."), thinks(content="No rain.")
ONE = says("assistant", "", tool_calls=[FORECAST])
TWO = says("assistant", "Checking.", tool_calls=[FORECAST, chats.call("clock")])
BOTH, QUIET_TWO = thinks(content="", tool_calls=[FORECAST]), TWO | {"content": ""}
FAMILIES = {
    "qwen2_5": [ANSWER, ONE, TWO],
    "qwen3": [ANSWER, THOUGHT, TWO, BOTH],
    "qwen3_5_think": [THOUGHT, TWO, BOTH],
    "qwen3_5_nothink": [ANSWER, TWO],
    "qwen3_coder": [ANSWER, TWO],
    "llama3_1": [ANSWER, ONE],
    "llama3_2": [ANSWER, ONE],
    "mistral_nemo": [QUIET_TWO],
    "mistral_medium_3_5": [ANSWER, TWO],
    "gptoss": [ANSWER, THOUGHT, ONE, BOTH],
    "gemma4": [ANSWER, QUIET_TWO],
    "glm4moe": [ANSWER, THOUGHT, TWO, BOTH],
    "glm4_7": [THOUGHT, BOTH],
    "deepseekv4_1_flash": [THOUGHT, BOTH],
    "olmo3_instruct": [ANSWER, TWO],
    "lfm2_2_5": [QUIET_TWO],
}


@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_template_writes_is_read_back(words, parse, name):
    tokenizer = words(name)
    replies = [written(tokenizer, message)[1].rstrip() + "</s>" for message in FAMILIES[name]]
    for row, message in zip(parse(tokenizer, replies), FAMILIES[name], strict=True):
        assert found(row) == essence(message)
        assert "".join(row["pieces"]) == message["content"]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe", "deepseekv4_1_flash"])
def test_an_argument_keeps_the_white_space_at_its_ends(words, parse, name):
    message = thinks(content="", tool_calls=[chats.call("forecast", town="    if a:\n\tb\n")])
    (row,) = parse(words(name), [written(words(name), message)[1].rstrip() + "</s>"])
    assert found(row)[2] == essence(message)[2]


Rank = enum.IntEnum("Rank", "FIRST SECOND")
Digit = enum.StrEnum("Digit", {"ONE": "1"})


class Trip(pydantic.BaseModel):
    rank: Rank
    digit: Digit
    then: "Trip | None" = None


class Plan(pydantic.BaseModel):
    trip: Trip
    rank: Rank | None
    digit: Digit


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe"])
def test_an_argument_gets_the_type_behind_a_reference(words, parse, name):
    plan = Plan(trip=Trip(rank=1, digit="1"), rank=2, digit="1").model_dump(mode="json")
    parameters = Plan.model_json_schema()
    parameters["properties"]["loop"] = {"anyOf": [{"$ref": "#/properties/loop"}] * 9}
    tools = [{"type": "function", "function": {"name": "book", "parameters": parameters}}]
    message = says("assistant", "", tool_calls=[chats.call("book", **plan, loop="a")])
    reply = written(words(name), message)[1].rstrip() + "</s>"
    assert found(parse(words(name), [reply], tools=tools)[0]) == essence(message)


CALL = '{"name": "clock", "arguments": {}}'
CLOCK = [{"name": "clock", "arguments": {}}]
BEGIN, SEPARATOR, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
GRANITE = "<|start_of_role|>assistant<|end_of_role|>{# <|tool_call|> <think> <response> #}"


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("smollm3", f"<think>\nHm\n</think>\n<tool_call>{CALL}</tool_call>", ("", "Hm", CLOCK)),
        ("olmo3_think", "Hm.</think>\n\nYes", ("Yes", "Hm.", [])),
        ("deepseek_r1_distill", "Hm\n</think>\n\nYes", ("Yes", "Hm", [])),
        ("phi4_mini_reasoning", "<think>Hm</think> A <think>", ("A <think>", "Hm", [])),
        ("phi4_mini", f"<|tool_call|>[{CALL}]<|/tool_call|>", ("", "", CLOCK)),
        ("{{ messages[0].content }}" + GRANITE, f"<|tool_call|>[{CALL}]", ("", "", CLOCK)),
        ("{{ messages[0].content }}" + GRANITE, f"<tool_call>[{CALL}]", ("", "", CLOCK)),
        (
            "{{ messages[0].content }}" + GRANITE,
            "<think>Hm</think><response>Yes</response>",
            ("Yes", "Hm", []),
        ),
        ("deepseekv3_v5", f"So{BEGIN}clock{SEPARATOR}{{}}{END}", ("So", "", CLOCK)),
        (
            "deepseekv3",
            f"Hm</think>{BEGIN}function{SEPARATOR}clock\n```json\n{{}}\n```{END}",
            ("", "Hm", CLOCK),
        ),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.clock <|constrain|>json<|message|>{}<|call|>",
            ("Wait", "", CLOCK),
        ),
        ("gemma4", "<|channel>thought\nHm<channel|>Yes", ("Yes", "Hm", [])),
        ("mistral_medium_3_5", "[THINK]Hm[/THINK]Yes", ("Yes", "Hm", [])),
    ],
)
def test_replies_as_models_write_them(words, parse, name, reply, expected):
    (row,) = parse(words(name, reply), [reply + "</s>"], tools=None)
    assert found(row) == expected


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", 'So\n<tool_call>\n{"name": "clock", "arguments": {]}\n</tool_call> then'),
        ("qwen3", '<tool_call>\n{"name": "clock", "arguments": {"a'),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "clock", "arguments": [1]}</tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n1\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>"),
        ("gemma4", '<|tool_call>call:f{a:<|"|>b}<tool_call|>'),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("olmo3_instruct", "<function_calls>f(1)</function_calls>"),
    ],
)
def test_a_malformed_call_stays_content(words, parse, name, reply):
    (row,) = parse(words(name), [reply])
    assert found(row) == (reply, "", [])


def reference(tokenizer, template, reply, **variables):
    prompt = tokenizer.apply_chat_template(
        [chats.QUESTION], tools=TOOLS, add_generation_prompt=True, return_dict=False, **variables
    )
    ids = ids_of(tokenizer, reply)
    return essence(tokenizer.parse_response(ids, template, prefix=prompt, tools=TOOLS))


@pytest.mark.parametrize(
    ("name", "model_type"), [("qwen3", "qwen2"), ("qwen3_5_think", "qwen3_5"), ("gemma4", "gemma4")]
)
def test_the_fallbacks_of_transformers_serve_agree(words, parse, name, model_type):
    tokenizer = words(name)
    replies = [ids_of(tokenizer, written(tokenizer, each)[1].rstrip()) for each in FAMILIES[name]]
    spelled = [i for byte in "a <think>b</think> <tool_call>" for i in ids_of(tokenizer, byte)]
    replies += [spelled] * (name != "gemma4")  # ordinary tokens make no mark
    expected = [reference(tokenizer, FALLBACKS[model_type], reply) for reply in replies]
    assert [found(row) for row in parse(tokenizer, replies)] == expected


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("qwen3", "qwen3"),
        ("qwen3_5_think", "qwen3_5"),
        ("glm4_7", "glm4moe"),
        ("llama3_1", "llama3"),
        ("gptoss", "gptoss"),
        ("olmo3_instruct", "olmo3"),
        ("gemma4", "gemma4"),
        ("lfm2_2_5", "lfm2_2_5"),
    ],
)
def test_a_folders_own_response_template_is_obeyed(words, parse, name, template):
    own = getattr(chat_template_utils, f"{template}_template")
    tokenizer = words(name, own=json.dumps(own))
    replies = [written(tokenizer, each)[1].rstrip().removesuffix("</s>") for each in FAMILIES[name]]
    expected = [reference(tokenizer, own, reply) for reply in replies]
    assert [found(row) for row in parse(tokenizer, replies)] == expected


@pytest.mark.parametrize(
    ("field", "reply"),
    [
        (
            {"content": "kv-lines", "content_args": {"kv_sep": "=", "line_sep": ";"}},
            "town = Oslo; km= 2 ;no;dry=1",
        ),
        (
            {
                "content": "xml-inline",
                "content_args": {
                    "tag_pattern": r"<(?P<key>\w+)(?P<how>!)?>(?P<value>[^<]*)",
                    "merge_duplicates": True,
                    "value_parser_by": {"group": "how", "parsers": {"!": {"name": "int"}}},
                },
            },
            "<days!>1<days!>2<days>3<town> x",
        ),
        (
            {
                "content": "python-call-list",
                "transform_each": True,
                "repeats": False,
                "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
            },
            "[forecast(town='it\\'s \"a\"', km='2', more={'a': [None, True, -1e3]}), a.b()]",
        ),
    ],
)
def test_content_parsers(words, parse, field, reply):
    calls = {"open": ["@", "@@"], "close": "$", "repeats": True}
    calls["transform"] = {"function": {"name": "forecast", "arguments": "{content}"}}
    thinking = {"open": "((", "close": "))", "repeats": True, "join": " | "}
    fields = {"tool_calls": calls | field, "thinking": thinking, "content": {}}
    own = {"start_anchor": "assistant\n", "fields": fields}
    tokenizer, reply = words("qwen2_5", own=json.dumps(own)), f"(( a ))((b))@@{reply}$ So"
    assert found(parse(tokenizer, [reply])[0]) == reference(tokenizer, own, reply)


def test_a_stop_string_is_in_no_part(words, parse):
    reply = "<think>Hm, ST</think>Yes ST STOP more"
    (row,) = parse(words("qwen3"), [reply], stop="STOP")
    assert found(row) == ("Yes ST", "Hm, ST", [])
    assert list(itertools.accumulate(row["pieces"]))[-1] == "Yes ST"


def test_a_continued_answer_keeps_its_first_space(words, parse):
    messages = [chats.QUESTION, says("assistant", "It is")]
    (row,) = parse(words("qwen3"), [" dry."], messages=messages, continue_final_message=True)
    assert found(row) == (" dry.", "", [])


def test_calls_may_be_forbidden(words, parse):
    reply = f"<tool_call>{CALL}</tool_call>"
    assert found(parse(words("qwen3"), [reply], tool_choice="none")[0]) == (reply, "", [])


HARMONY = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "leads", "refused"),
    [
        ("qwen3", ["", "<think>\nHm\n</think>\n\n"], ["<think>Hm</s>", "<think></think><think>"]),
        ("olmo3_think", ["Hm</think>\n\n"], ["Hm</think>No", "Hm</s>"]),
        ("gptoss", [HARMONY, "<|channel|>final<|message|>"], ["{"]),
        ("gemma4", ["", "<|channel>thought\nHm<channel|>"], ["<channel|>"]),
        ("llama3_1", [""], ["<think>"]),
    ],
)
def test_a_model_may_think_before_its_json(words, parse, name, leads, refused):
    answer, variables = '{"name": "a </b>"}', {"enable_thinking": True}
    row = {"json_schema": {"type": "object"}, "tools": None, "chat_template_kwargs": variables}
    tokenizer = words(name)
    rows = parse(tokenizer, [lead + answer for lead in leads], **row)
    assert [found(row) for row in rows] == [(answer, "Hm" * ("Hm" in lead), []) for lead in leads]
    assert {row["finish_reason"] for row in rows} == {"stop"}
    for reply, result in zip(refused, parse(tokenizer, refused, **row), strict=True):
        assert len(result["token_ids"]) < len(ids_of(tokenizer, reply))


def test_a_call_may_be_demanded_or_stand_in_for_the_json(words, parse):
    tokenizer, named = words("qwen3"), {"type": "function", "function": {"name": "forecast"}}
    assert found(parse(tokenizer, [f"<think>Hm</think>{CALL}"], tool_choice="required")[0]) == (
        "",
        "Hm",
        CLOCK,
    )
    assert parse(tokenizer, [CALL], tool_choice=named)[0]["generated_text"] == '{"name": "'
    (row,) = parse(tokenizer, [f"<tool_call>{CALL}</tool_call></s>"], json_schema={"const": 1})
    assert found(row) == ("", "", CLOCK)
    named["function"]["name"] = "other"
    assert "no function named other" in parse(tokenizer, [""], tool_choice=named)[0]["error"]


STRICT = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
TOWN = '{"town": "</tool_call>"}'
IN_TOWN = {"name": "forecast", "arguments": json.loads(TOWN)}
NAMED = '{"name": "forecast", "arguments": '


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("qwen3", f"<tool_call>\n{NAMED}"),
        ("qwen3_coder", "<tool_call>\n<function=forecast>"),
        ("llama3_1", NAMED),
        ("mistral_medium_3_5", "[TOOL_CALLS]forecast[ARGS]"),
        ("gptoss", "<|channel|>commentary to=functions.forecast <|message|>"),
        ("gemma4", "<|tool_call>call:forecast"),
        ("glm4moe", "<tool_call>forecast\n"),
        ("lfm2_2_5", f"<|tool_call_start|>{NAMED}"),
    ],
)
def test_the_call_of_a_strict_tool_is_held_to_its_schema(words, parse, name, opening):
    replies = [opening + each + "}</s>" for each in (TOWN, '{"town": 7}', '{"km": 7}')]
    valid, *invalid = parse(words(name), replies, tools=STRICT)
    assert (found(valid), valid["finish_reason"]) == (("", "", [IN_TOWN]), "stop")
    for row, last in zip(invalid, ['"town": ', '{"'], strict=True):
        assert (row["generated_text"].endswith(last), found(row)[2]) == (True, [])


def test_a_reply_is_free_around_the_calls_of_strict_tools(words, parse):
    calls = "".join(f"\n<tool_call>\n{each}\n</tool_call>" for each in (NAMED + TOWN + "}", CALL))
    (row,) = parse(words("qwen3"), [f"<think><tool_call>?</think>So:{calls}</s>"], tools=STRICT)
    assert found(row) == ("So:", "<tool_call>?", [IN_TOWN, *CLOCK])
    loose = "<tool_call>\n<function=clock>\n</function>\n</tool_call></s>"
    assert found(parse(words("qwen3_coder"), [loose], tools=STRICT)[0]) == ("", "", CLOCK)
