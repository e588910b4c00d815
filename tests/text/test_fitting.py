"""A conversation reaches its template in a form that it understands, and all of it comes out."""

import json

import chats
import pytest
from chats import ANSWER, QUESTION, SYSTEM, TEMPLATES, call, parts, says, target_texts

NO = says("assistant", "No.")
ARGUMENTS = {"town": 'Å "b"', "days": 2}
CALL = call("forecast", **ARGUMENTS)
AS_TEXT = CALL | {
    "function": {"name": "forecast", "arguments": json.dumps(ARGUMENTS, ensure_ascii=False)}
}
THOUGHT = "<think>\nLook up.\n</think>\n\nNo."


def calling(*calls, content=""):
    return [QUESTION, says("assistant", content, tool_calls=list(calls)), ANSWER, NO]


def loop(body):
    return (
        "{% for m in messages %}<|{{ m.role }}|>"
        + body
        + "</s>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    )


EACH_CALL = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
PRINTS_ALL = loop(EACH_CALL + "{{ c.function.arguments }}{% endfor %}")
DEVELOPER = SYSTEM | {"role": "developer"}
IN_PARTS = [says("system", parts("Be ", "brief.")), says("user", parts("Rain ", "tomorrow?")), NO]
FUNCTION = ANSWER | {"role": "function"}
# The template, what the row has, and its equivalent for transformers.
FORMS = {
    "parts rejected": ("qwen2_5", IN_PARTS, [SYSTEM, QUESTION, NO]),
    "parts dropped": ("qwen3", IN_PARTS[1:], [QUESTION, NO]),
    "second part dropped": ("gemma3", IN_PARTS, [SYSTEM, QUESTION, NO]),
    "parts printed": (PRINTS_ALL, IN_PARTS, [SYSTEM, QUESTION, NO]),
    "parts needed": (
        "idefics3",
        [QUESTION, NO],
        [says("user", parts("Rain tomorrow?")), says("assistant", parts("No."))],
    ),
    "objects needed": ("llama3_1", calling(AS_TEXT), calling(CALL)),
    "text needed": ("deepseekv3", calling(CALL), calling(AS_TEXT)),
    "null needed": ("deepseek_r1_distill_training", calling(CALL), calling(AS_TEXT, content=None)),
    "dict and None printed": (PRINTS_ALL, calling(AS_TEXT, content=None), calling(AS_TEXT)),
    "a null argument is no null content": (
        "gemma4",
        *[calling(call("forecast", town=None), content=None)] * 2,
    ),
    "bare call": ("llama3_1", calling(CALL["function"]), calling(CALL)),
    "long integer": ("qwen2_5", calling(call("f", id=10**30)), calling(call("f", id=10**30))),
    "function_call field": (
        "qwen2_5",
        [QUESTION, says("assistant", None, function_call=AS_TEXT["function"]), FUNCTION, NO],
        calling(CALL),
    ),
    "function_call role": (
        "qwen2_5",
        [QUESTION, says("function_call", json.dumps([CALL["function"]] * 2)), ANSWER, NO],
        calling(CALL, CALL),
    ),
    "data dropped": (
        "qwen3",
        [QUESTION, says("tool", {"degrees": 20}), NO],
        [QUESTION, says("tool", '{"degrees": 20}'), NO],
    ),
    "developer unknown": ("llama3", [DEVELOPER, QUESTION, NO], [SYSTEM, QUESTION, NO]),
    "developer known": (
        loop("{{ '!' if m.role == 'developer' }}{{ m.content }}"),
        *[[DEVELOPER, QUESTION, NO]] * 2,
    ),
    "reasoning as text": (
        "smollm3",
        [QUESTION, NO | {"reasoning_content": "Look up."}],
        [QUESTION, says("assistant", THOUGHT)],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_template_gets_a_form_that_it_understands(tokenize, tmp_path, name):
    template, given, plain = FORMS[name]
    tokenizer = chats.write_tokenizer(tmp_path, TEMPLATES.get(template, template))
    [row] = tokenize(tmp_path, [{"messages": given}]).rows
    assert tokenizer.decode(row["input_ids"]) == tokenizer.apply_chat_template(
        plain, tokenize=False
    )
    [row] = tokenize(tmp_path, [{"messages": given[:-1]}], mode="prompts").rows
    prompt = tokenizer.apply_chat_template(plain[:-1], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(row["input_ids"]) == prompt


DEEPSEEK_END = "<｜end▁of▁sentence｜>"
EARLIER = [QUESTION, says("assistant", THOUGHT), says("user", "Sure?")]
# The template, the messages, and the targets: the last is what follows the generation prompt.
REPLIES = {
    "system": ("mistral_nemo", [SYSTEM, QUESTION, NO, QUESTION, NO], ["No.</s>"] * 2),
    "system, with tags": ("mistral_7b_v0_3_training", [SYSTEM, QUESTION, NO], [" No.</s>"]),
    "default system": (
        loop("{{ 'Be kind. ' if loop.last and m.role == 'user' }}{{ m.content }}"),
        [QUESTION, NO],
        ["No.</s>"],
    ),
    "reasoning that the prompt opens": (
        "deepseek_r1_distill",
        [*EARLIER, says("assistant", THOUGHT)],
        ["\n\nNo." + DEEPSEEK_END, "Look up.\n</think>\n\nNo." + DEEPSEEK_END],
    ),
    "reasoning in a field": (
        "deepseek_r1_distill",
        [QUESTION, NO | {"thinking": "Look up."}],
        ["Look up.\n</think>\n\nNo." + DEEPSEEK_END],
    ),
    "reasoning alone, under another tag": (
        loop("{{ m.content.split('[/MUSE]')[-1] }}"),
        [QUESTION, says("assistant", "[MUSE]Hm.[/MUSE]")],
        ["[MUSE]Hm.[/MUSE]</s>"],
    ),
}


@pytest.mark.parametrize("name", REPLIES)
def test_the_reply_follows_the_generation_prompt(tokenize, tmp_path, name):
    template, messages, targets = REPLIES[name]
    tokenizer = chats.write_tokenizer(tmp_path, TEMPLATES.get(template, template))
    [row] = tokenize(tmp_path, [{"messages": messages}]).rows
    prompt = tokenizer.apply_chat_template(
        messages[:-1], add_generation_prompt=True, tokenize=False
    )
    assert tokenizer.decode(row["input_ids"]) == prompt + targets[-1]
    assert target_texts(tokenizer, row) == targets


LOSSES = {
    "the tool calls of message 1": ("phi3", {"messages": calling(CALL, content="Checking.")[:2]}),
    "the tool calls of message 1 ": ("gptoss", {"messages": calling(CALL, call("clock"))}),
    "the tool calls of message 1 (": (
        loop(EACH_CALL + "{{ c.function.arguments.keys()|list }}{% endfor %}"),
        {"messages": calling(call("f", days=2))},
    ),
    "the text of message 1": ("llama3_1", {"messages": calling(CALL, content="Checking.")}),
    "the text of message 2": ("phi3", {"messages": [QUESTION, NO, ANSWER, NO]}),
    "the text of message 0": (loop("{{ m.content[:9] }}"), {"messages": [QUESTION, NO]}),
    'the text in "system"': (
        loop("{{ m.content if m.role != 'system' }}"),
        {"system": "No.", "messages": [QUESTION, NO]},  # the same words elsewhere do not count
    ),
    "the reasoning of message 1": ("qwen2_5", {"messages": [QUESTION, NO | {"reasoning": "Hm."}]}),
    "the reasoning of message 1 ": ("deepseekv3_v5", {"messages": EARLIER[:2]}),  # thinking is off
    'the definitions in "tools"': ("smollm2", {"messages": [QUESTION, NO], "tools": chats.TOOLS}),
}


@pytest.mark.parametrize("part", LOSSES)
def test_what_is_left_out_is_named(tokenize, tmp_path, part):
    template, row = LOSSES[part]
    chats.write_tokenizer(tmp_path, TEMPLATES.get(template, template))
    assert "leaves out " + part in tokenize(tmp_path, [row], status=1).stderr


@pytest.mark.parametrize(
    "change",
    [
        "|trim",
        "|tojson",
        "|tojson(true)",
        "|e",
        "|upper",
        ".split()|join(' ')",
        ".replace('/no_think', '')",
        ".replace('b', 'c')",
    ],
)
def test_respelled_text_is_not_lost(tokenize, tmp_path, change):
    tokenizer = chats.write_tokenizer(tmp_path, loop("{{ m.content" + change + " }}"))
    messages = [
        says(role, "\u3000 a\t'b' \"é\" \\ <c> /no_think\n") for role in ("user", "assistant")
    ]
    [row] = tokenize(tmp_path, [{"messages": messages}]).rows
    assert tokenizer.decode(row["input_ids"]) == tokenizer.apply_chat_template(
        messages, tokenize=False
    )


def test_real_templates_refuse_only_what_they_lose(tokenize, tmp_path):
    tokenizer = chats.write_tokenizer(tmp_path)
    question = says("user", ' Say "alpha" & <b>\n')
    earlier = [question, says("assistant", "bravo\n", thinking="Hm."), says("user", "charlie")]
    talks = {
        "delta alpha bravo charlie No.": [says("system", "delta "), *earlier, NO],
        "alpha forecast echo clear No.": [question, *calling(call("forecast", town="echo\n"))[1:]],
    }
    kept = 0
    originals = {name: text for name, text in TEMPLATES.items() if "training" not in name}
    for name, template in originals.items():
        (tmp_path / "chat_template.jinja").write_text(template)
        for words, messages in talks.items():
            result = tokenize(tmp_path, [{"messages": messages}], threads=1, status=None)
            try:
                text = tokenizer.apply_chat_template(
                    messages, chat_template=template, tokenize=False
                )
            except Exception:  # a template can raise anything
                text = ""
            ours = "".join(tokenizer.decode(row["input_ids"]) for row in result.rows)
            if all(word in text for word in words.split()):
                # Some keep the earlier reasoning only while they generate.
                assert ours in (text, text + "</s>") or "Hm." in ours, (name, result.stderr)
                kept += 1
            elif result.returncode == 0:
                assert all(word in ours for word in words.split()), name
    assert kept > len(originals)
