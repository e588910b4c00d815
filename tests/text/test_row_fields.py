"""A field that other trainers act on is obeyed, or refused by its name."""

import decimal
import json
import math

import chats
import pandas as pd
import pytest
import transformers
from chats import QUESTION, SYSTEM, TEMPLATES, says, target_texts

import overspill as osp

NO, YES = says("assistant", "No."), says("assistant", "Yes.")
AGAIN = says("user", "Sure?")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    chats.write_tokenizer(folder, TEMPLATES["qwen3"])
    return folder


@pytest.fixture(scope="module")
def tokenizer(qwen):
    return transformers.AutoTokenizer.from_pretrained(qwen)


@pytest.mark.parametrize(
    "template",
    [TEMPLATES["qwen2_5"], TEMPLATES["qwen2_5_training"], chats.INDEXED, chats.INDEXED_WITH_TAGS],
    ids=["loop", "tags", "indices", "indices and tags"],
)
def test_a_turn_without_weight_is_only_context(tokenize, tmp_path, template):
    tokenizer = chats.write_tokenizer(tmp_path, template)
    marks = [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"loss_weight": 0}, {"train": False}]
    rows = [{"messages": [QUESTION, NO | mark, AGAIN, YES | {"weight": 1}]} for mark in marks]
    rows.append({"messages": [QUESTION, NO | {"weight": None}, AGAIN, YES | {"loss": False}]})
    *later, earlier = tokenize(tmp_path, rows).rows
    ids = tokenizer.apply_chat_template([QUESTION, NO, AGAIN, YES])["input_ids"]
    for row, text in [*((row, "Yes.") for row in later), (earlier, "No.")]:
        assert row["input_ids"] == ids
        assert [target.partition("<")[0] for target in target_texts(tokenizer, row)] == [text]


def test_system_and_history_columns(tokenize, qwen, tokenizer):
    columns = {"system": "Be brief.", "history": [["Rain tomorrow?", "No."]]}
    messages = [SYSTEM, QUESTION, NO, AGAIN, YES]
    shared = [{"from": "human", "value": "Sure?"}, {"from": "gpt", "value": "Yes."}]
    rows = [
        columns | {"instruction": "Sure?", "output": "Yes."},
        columns | {"conversations": shared},
        columns | {"messages": [SYSTEM, AGAIN, YES], "history": json.dumps([QUESTION, NO])},
        {"messages": messages, "system": "", "history": []},
        columns | {"prompt": "Sure?", "completion": "Yes."},
    ]
    results = tokenize(qwen, rows).rows
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    assert [row["input_ids"] for row in results] == [ids] * 5
    assert [len(target_texts(tokenizer, row)) for row in results] == [2, 2, 2, 2, 1]
    [prompt] = tokenize(qwen, rows[-1:], mode="prompts").rows
    expected = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)
    assert prompt["input_ids"] == expected["input_ids"]


def test_system_and_history_without_a_template(tokenize, tmp_path):
    tokenizer = chats.write_tokenizer(tmp_path)
    row = {"system": "a", "history": [["b", "c"]], "instruction": "d", "output": "e"}
    [result] = tokenize(tmp_path, [row]).rows
    assert tokenizer.decode(result["input_ids"]) == "a\n\nb\n\nc\n\nd\n\ne</s>"
    assert target_texts(tokenizer, result) == ["e</s>"]


def test_template_variables(tokenize, qwen, tokenizer):
    given = {"enable_thinking": False, "tools": chats.TOOLS}
    rows = [{"messages": [QUESTION], "chat_template_kwargs": k} for k in (given, json.dumps(given))]
    expected = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, **given)
    results = tokenize(qwen, rows, mode="prompts").rows
    assert [row["input_ids"] for row in results] == [expected["input_ids"]] * 2


def test_documents_reach_a_template_that_writes_them(tokenize, tmp_path):
    template = "{% for each in documents %}{{ each.text }}{% endfor %}" + TEMPLATES["qwen2_5"]
    tokenizer = chats.write_tokenizer(tmp_path, template)
    given = {"documents": [{"title": "Rain", "text": "None is due."}]}
    [row] = tokenize(tmp_path, [{"messages": [QUESTION, NO]} | given]).rows
    assert row["input_ids"] == tokenizer.apply_chat_template([QUESTION, NO], **given)["input_ids"]


def test_a_prompt_and_completion_come_before_messages(tokenize, qwen, tokenizer):
    pair = {"prompt": [QUESTION, NO, AGAIN], "completion": [YES]}
    alone, beside = tokenize(qwen, [pair, pair | {"messages": [QUESTION, NO, AGAIN, YES]}]).rows
    assert beside == alone
    assert len(target_texts(tokenizer, beside)) == 1


def test_a_sharegpt_test_file_is_answered(tokenize, qwen, tokenizer):
    turns = [{"from": "human", "value": "Sure?"}, {"from": "gpt", "value": "Yes."}]
    [row] = tokenize(qwen, [{"conversations": turns}], mode="prompts").rows
    expected = tokenizer.apply_chat_template([AGAIN], add_generation_prompt=True)
    assert row["input_ids"] == expected["input_ids"]


def test_a_row_may_ask_to_be_continued(tokenize, qwen, tokenizer):
    asked = {"continue_final_message": True}
    messages = [QUESTION, says("assistant", chats.parts("N", "o."))]
    [row] = tokenize(qwen, [{"messages": messages} | asked], mode="prompts").rows
    assert row["input_ids"] == tokenizer.apply_chat_template([QUESTION, NO], **asked)["input_ids"]


def test_masks_select_the_targets(tokenize, qwen):
    ids, first, second = [5, 6, 7, 8], [0, 1, 1, 1], [0, 0, 1, 0]
    rows = [
        {"assistant_masks": first},
        {"assistant_masks": first, "completion_mask": second},
        {"completion_mask": first, "labels": [5, 6, -100, 8], "attention_mask": [1, 1, 1, 0]},
    ]
    results = tokenize(qwen, [{"input_ids": ids} | row for row in rows]).rows
    expected = [[-100, 6, 7, 8], [-100, -100, 7, -100], [-100, 6, -100]]
    assert [row["labels"] for row in results] == expected


def test_nan_is_blank_and_a_number_is_its_text(tokenize, qwen):
    rows = [
        '{"instruction": 7, "input": NaN, "system": NaN, "messages": NaN, "output": 0.10}',
        '{"instruction": "7", "output": "0.10"}',
        '{"messages": [{"role": "user", "content": 7}, {"role": "assistant", "content": 0.10}]}',
        f'{{"prompt": -0, "completion": {"9" * 30}}}',
        f'{{"prompt": "-0", "completion": "{"9" * 30}"}}',
    ]
    a, b, c, d, e = tokenize(qwen, "\n".join(rows)).rows
    assert (a, c, d) == (b, b, e)


def test_empty_completions_are_counted_and_not_trained(tokenize, qwen):
    rows = [
        {"prompt": "a", "completion": "</s>"},
        {"prompt": "Total", "completion": ""},
        {"prompt": "a", "completion": math.nan},
        {"instruction": "a", "output": " ", "history": [["b", "c"]]},
        {"messages": [QUESTION, says("assistant", "")]},
        {"prompt": [QUESTION], "completion": []},
        {"prompt": 7, "Completion": None},
        {"prompt": [QUESTION], "completion": None},
        {"instruction": "a", "input": None, "output": None},
        {"text": None},
    ]
    result = tokenize(qwen, rows, mode="stored")
    assert result.rows == tokenize(qwen, rows[:1]).rows
    assert "8 rows have an empty completion" in result.stderr
    assert "(first at line 2)" in result.stderr


CHAT, IDS = {"messages": [QUESTION, NO]}, {"input_ids": [5, 6, 7]}
IMAGE = [{"type": "image", "image": "a.png"}, *chats.parts("What?")]
REFUSED = {
    '"chosen" makes this a preference row. TRL\'s DPOTrainer': CHAT | {"chosen": NO},
    '"rejected" makes': {"prompt": "a", "rejected": "b"},
    '"label" makes': {"prompt": "a", "completion": "b", "label": True},
    '"kto_tag" makes': CHAT | {"kto_tag": False},
    '"completion" would be left out': {"messages": [QUESTION], "completion": "No."},
    '"output" would be left out': {"conversations": [QUESTION, NO, AGAIN], "output": "Yes."},
    'the text in "documents"': CHAT | {"documents": [{"title": "Rain", "text": "None is due."}]},
    '"images"': CHAT | {"images": ["a.png"]},
    'type "image"': {"messages": [says("user", IMAGE), NO]},
    '"weight" is 0.5': {"messages": [QUESTION, NO | {"weight": 0.5}]},
    '"loss" contradicts "weight"': {"messages": [QUESTION, NO | {"weight": 1, "loss": False}]},
    '"train" asks to train on a turn': {"messages": [QUESTION | {"train": True}, NO]},
    '"train_detail"': {"messages": [QUESTION, NO | {"train_detail": [{"train": False}]}]},
    '"system" differs': {"system": "Be long.", "messages": [SYSTEM, QUESTION, NO]},
    '"system" has no place': {"system": "Be brief.", "text": "a"},
    "history[0]: expected": CHAT | {"history": [["a"]]},
    '"chat_template" in chat_template_kwargs': CHAT
    | {"chat_template_kwargs": {"chat_template": "a"}},
    '"completion_mask" needs': CHAT | {"completion_mask": [1]},
    "assistant_masks has 2 items for 3": IDS | {"assistant_masks": [0, 1]},
    '"position_ids"': IDS | {"position_ids": [0, 1, 0]},
    '"seq_lengths"': IDS | {"seq_lengths": [2, 1]},
    '"shift_labels"': IDS | {"shift_labels": [6, 7, -100]},
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_by_name(tokenize, qwen, message):
    assert message in tokenize(qwen, [REFUSED[message]], status=1).stderr


def test_fields_that_only_look_alike_change_nothing(tokenize, qwen):
    extra = {"label": "rain", "chosen": None, "images": [], "weight": 3, "documents": "none"}
    plain, other = tokenize(qwen, [CHAT, CHAT | extra]).rows
    assert plain == other


def test_own_numbers_come_back_as_written(overspill, model):
    own = f'"id":{"1234567890" * 3},"n":[1e400,0.10,-0,1E-0,-{"9" * 19}],"tools":"[1.0]"'
    line = f'{{"input_ids":[5,6],{own}}}'
    result = overspill("generate", model, "--input", "-", "--max-new-tokens", 1, input=line)
    assert own in result.stdout


def test_python_rows_follow_the_same_rules(open_engine, text_model):
    engine = open_engine(text_model)
    expected = engine.tokenize([{"instruction": "7", "output": "0.10", "system": "a"}] * 2)
    columns = {"instruction": [7, 7], "output": [decimal.Decimal("0.10")] * 2, "system": "a"}
    assert engine.tokenize(columns) == expected
    assert engine.tokenize(pd.DataFrame(columns | {"input": [math.nan, pd.NA]})) == expected
    for field in ("image", "input"):
        with pytest.raises(osp.OverspillError, match=f'"{field}"'):
            engine.tokenize([{"instruction": "a", "output": "b", field: object()}])
