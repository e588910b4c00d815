"""Settings in a row, and the flags that stand for them, against transformers."""

import json

import chats
import models
import pytest
import torch
import transformers
from chats import says
from command import errors_in, json_lines

PROMPT = {"input_ids": [7, 8, 9, 7, 8]}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # generate on unusual lengths


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings") / "model"
    models.copy(models.folder("llama", vocab_size=264), folder, max_position_embeddings=2048)
    chats.write_tokenizer(folder, chats.TEMPLATES["qwen3"])
    return folder


@pytest.fixture(scope="module")
def generate(paced, talker):
    def run(rows, **flags):
        return paced("generate", talker, "--input", "-", input=json_lines(rows), **flags)

    return run


def tokens(rows):
    return [row["token_ids"] for row in rows]


def reference(model, **arguments):
    ids = PROMPT["input_ids"]
    return model.generate(torch.tensor([ids]), **arguments)[0, len(ids) :].tolist()


def test_each_row_is_generated_as_transformers_would(generate, open_engine, talker):
    model = models.load(talker)
    plain = reference(model, max_new_tokens=12)
    cases = [
        {"max_new_tokens": 3},
        {"max_length": 9},
        {"max_length": 9, "max_new_tokens": 6},
        {"max_new_tokens": 12, "eos_token_id": [plain[4]]},
        {"max_new_tokens": 12, "eos_token_id": plain[2], "min_new_tokens": 6},
        {"max_new_tokens": 12, "eos_token_id": plain[2], "min_length": 10},
        {"max_new_tokens": 30, "repetition_penalty": 1.8, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 12, "bad_words_ids": [plain[1:3]], "suppress_tokens": [plain[5]]},
        {"max_new_tokens": 12, "do_sample": True, "top_k": 1},
        {"max_new_tokens": 12, "do_sample": False, "temperature": 5.0, "num_beams": 1},
    ]
    expected = [reference(model, **case) for case in cases]
    rows = generate([PROMPT | case for case in cases], max_new_tokens=2, temperature=0).rows
    assert tokens(rows) == expected
    assert [{key: row[key] for key in case} for row, case in zip(rows, cases, strict=True)] == cases
    engine = open_engine(talker, dtype="f32")
    assert [engine.generate(PROMPT, **case)[0]["token_ids"] for case in cases] == expected
    config = transformers.GenerationConfig(**cases[3])
    engine = open_engine(talker, dtype="f32", generation_config=config)
    assert tokens(engine.generate(PROMPT, pad_token_id=0)) == [expected[3]]
    assert tokens(generate([PROMPT], max_length=9).rows) == [expected[1]]


def test_bias_and_openais_penalties(generate, talker):
    def penalize(ids, scores):  # the formula in OpenAI's guide
        counts = torch.bincount(ids[0, len(PROMPT["input_ids"]) :], minlength=264)
        return scores - 0.3 * counts - 0.4 * (counts > 0)

    bias = {7: 4.0, 100: 3.5, 101: 3.0, 5: -100.0}
    expected = reference(
        models.load(talker),
        max_new_tokens=40,
        repetition_penalty=1.1,
        sequence_bias={(token,): value for token, value in bias.items()},
        logits_processor=[penalize],
    )
    assert len(set(expected)) < 35
    settings = {"frequency_penalty": 0.3, "presence_penalty": 0.4, "repetition_penalty": 1.1}
    own = PROMPT | settings | {"logit_bias": bias, "max_tokens": 40}
    assert tokens(generate([own]).rows) == [expected]
    flags = settings | {"logit_bias": json.dumps(bias), "max_new_tokens": 40}
    assert tokens(generate([PROMPT], **flags).rows) == [expected]


def test_a_row_samples_as_its_flags_would_in_any_crowd(generate):
    flags = {"temperature": 1.5, "top_p": 0.9, "min_p": 0.01, "seed": 5, "max_new_tokens": 9}
    thrice = tokens(generate([PROMPT] * 3, **flags).rows)
    assert len({tuple(each) for each in thrice}) == 3
    assert tokens(generate([PROMPT], num_return_sequences=3, **flags).rows) == thrice
    own = PROMPT | flags
    crowd = generate([PROMPT, own, own | {"num_return_sequences": 3}], max_new_tokens=4, top_k=50)
    assert tokens(crowd.rows)[1:] == [thrice[0], *thrice]


def test_the_likeliest_tokens(generate, talker):
    model, words = models.load(talker), transformers.AutoTokenizer.from_pretrained(talker)
    rows = [PROMPT, PROMPT | {"top_logprobs": 1}, PROMPT | {"top_logprobs": 0}]
    row, one, none = generate(rows, top_logprobs=4, max_new_tokens=6, temperature=2).rows
    logits = model(torch.tensor([PROMPT["input_ids"] + row["token_ids"]])).logits[0, 4:-1]
    for listed, place in zip(row["top_logprobs"], logits.log_softmax(1), strict=True):
        values, ids = place.topk(4)
        assert [each["token_id"] for each in listed] == ids.tolist()
        assert [each["token"] for each in listed] == [words.decode([i]) for i in ids]
        assert [each["logprob"] for each in listed] == pytest.approx(values.tolist(), abs=1e-5)
    assert {len(listed) for listed in one["top_logprobs"]} == {1}
    assert none["top_logprobs"] == 0


def test_stops_of_a_row_replace_the_flags(generate):
    letters = {"logit_bias": {str(i): 20 for i in range(64, 90)}, "max_new_tokens": 20}
    text = generate([PROMPT | letters]).rows[0]["generated_text"]
    stop = text[8:10]
    rows = [
        PROMPT | letters | own for own in ({"stop": stop}, {"stop_strings": [stop]}, {"stop": []})
    ]
    results = generate(rows, stop=text[0]).rows
    assert [row["generated_text"] for row in results] == [text.split(stop)[0]] * 2 + [text]


def test_the_system_message_and_variables_are_defaults(generate, talker):
    words = transformers.AutoTokenizer.from_pretrained(talker)
    user, usual, own = says("user", "Hi"), says("system", "Usual"), says("system", "Own")
    rows = [
        {"messages": [user]},
        {"prompt": "Hi", "chat_template_kwargs": {"other": 1}},
        {"messages": [own, user], "chat_template_kwargs": {"enable_thinking": True}},
        {"messages": [user], "system": "Own"},
    ]
    meant = [(usual, False), (usual, False), (own, True), (own, False)]
    how = {"add_generation_prompt": True, "return_dict": False}
    given = [
        {"input_ids": words.apply_chat_template([first, user], enable_thinking=thinks, **how)}
        for first, thinks in meant
    ]
    flags = {"system": "Usual", "chat_template_kwargs": '{"enable_thinking": false}'}
    results = generate(rows + given, max_new_tokens=3, **flags).rows
    assert [row["logprobs"] for row in results[:4]] == [row["logprobs"] for row in results[4:]]
    assert [
        {key: result[key] for key in result if key in (*row, "system")}
        for row, result in zip(rows, results, strict=False)
    ] == rows
    assert ["generated_message" in row for row in results] == [True] * 4 + [False] * 4


def test_cells_of_a_csv_file(overspill, generate, talker, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(
        'prompt,Temperature,seed,max_tokens,do_sample,stop\na,1.5,7,4.0,,"[""x""]"\nb,,,,True,\n'
    )
    rows = [
        {"prompt": "a", "temperature": 1.5, "seed": 7, "max_new_tokens": 4, "stop": "x"},
        {"prompt": "b", "do_sample": True},
    ]
    result = overspill("generate", talker, "--input", path, max_new_tokens=6)
    assert tokens(result.rows) == tokens(generate(rows, max_new_tokens=6).rows)
    assert result.rows[0]["max_tokens"] == "4.0"
    assert '"temperature" is this row\'s own setting' in result.stderr


def test_columns_that_only_have_a_settings_name_stay_data(generate):
    (plain,) = generate([PROMPT], max_new_tokens=4).rows
    data = {"temperature": "warm", "seed": "avocado", "stop": 3, "top_k": ["a"], "n": 5}
    result = generate([PROMPT | data], max_new_tokens=4)
    assert result.rows == [plain | data]
    assert "only data" in result.stderr
    data = {"temperature": -4, "max_length": 1}
    assert generate([PROMPT | data], max_new_tokens=4, ignore_row_settings=True).rows == [
        plain | data
    ]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": -4}, '"temperature" is -4, but must be'),
        ({"top_p": "most"}, '"top_p" is "most", but must be a number'),
        ({"max_tokens": 0}, '"max_tokens" is 0'),
        ({"logit_bias": {"264": 1}}, "token ids are 0 to 263"),
        ({"stop": ["a", ""]}, "strings of 1 to 255 bytes"),
        ({"num_beams": 2}, '"num_beams" is not supported'),
        ({"response_format": {"type": "xml"}}, '"response_format" is'),
    ],
)
def test_a_wrong_setting_is_named_with_its_line(generate, fields, cause):
    result = generate([PROMPT, PROMPT | fields], status=1)
    assert not result.rows
    assert ":2: " in errors_in(result.stderr)[0]
    assert cause in result.stderr


def test_resuming_ends_in_the_same_bytes(overspill, talker, tmp_path):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 2}, "maxItems": 2}
    asked = {"messages": [says("user", "Hi")], "temperature": 1, "top_logprobs": 2}
    tool = chats.function("f", "", ["token_ids"], token_ids={"const": [1]})
    rows = [
        asked | {"num_return_sequences": 3, "json_schema": schema},
        PROMPT | {"max_length": 8},
        asked | {"tools": [tool], "tool_choice": "required", "max_new_tokens": 80},
        asked | {"seed": 1},
    ]
    output = tmp_path / "results.jsonl"
    flags = {"output": output, "max_new_tokens": 20}
    words = ["generate", talker, "--input", models.write_rows(tmp_path / "rows.jsonl", rows)]
    overspill(*words, **flags)
    whole = output.read_bytes()
    lines = whole.splitlines(keepends=True)
    assert json.loads(lines[4])["generated_message"]["tool_calls"][0]["function"]["name"] == "f"
    for kept in (2, 5):
        output.unlink()
        output.write_bytes(b"".join(lines[:kept]) + lines[kept][:-40])
        overspill(*words, resume=True, **flags)
        assert output.read_bytes() == whole
    assert (
        "other settings" in overspill(*words, resume=True, top_logprobs=1, status=1, **flags).stderr
    )


@pytest.mark.memory
def test_the_minimum_budget_holds(generate, tmp_path):
    schema = {"enum": [f"value {i}" for i in range(4000)]}
    rows = [{"messages": [says("user", f"{i}")], "json_schema": schema} for i in range(6)]
    flags = {"top_logprobs": 200, "max_new_tokens": 64, "report": tmp_path / "report.json"}
    roomy = generate(rows, **flags)
    least = json.loads(flags["report"].read_text())["minimum_memory_bytes"]
    tight = generate(rows, memory=least, **flags)
    assert tight.peak_bytes <= least
    assert tight.rows == roomy.rows
