"""Each key of generation_config.json is applied as in transformers, or refused."""

import json
import re
import shutil

import models
import pytest
import torch
import transformers
from command import errors_in, json_lines

PROMPTS = [*models.rows([1, 3, 9]), {"input_ids": [7, 8, 9] * 4}]
BRIEF = {"max_new_tokens": 12, "eos_token_id": 2}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # generate on unusual lengths


def configured(source, target, keys):
    shutil.copytree(source, target, dirs_exist_ok=True)
    (target / "generation_config.json").write_text(json.dumps(keys))
    return target


@pytest.fixture
def llama_with(tmp_path):
    return lambda keys: configured(models.folder("llama"), tmp_path / "llama", keys)


@pytest.fixture(scope="module")
def generate(paced):
    def run(folder, prompts=PROMPTS, **flags):
        return paced("generate", folder, "--input", "-", input=json_lines(prompts), **flags)

    return run


def new_tokens(result):
    return [row["token_ids"] for row in result.rows]


def reference(folder, prompts=PROMPTS, **arguments):
    model = models.load(folder)
    return [
        model.generate(torch.tensor([ids]), **arguments)[0, len(ids) :].tolist()
        for ids in (row["input_ids"] for row in prompts)
    ]


@pytest.fixture(scope="module")
def plain():
    """What the model writes unhindered. Keys are aimed at these tokens, so that they matter."""
    return reference(models.folder("llama"), **BRIEF)


# Of `plain`, the keys to test and those that go with them.
CASES = {
    "max_length": lambda _: ({"max_length": 14}, {"max_new_tokens": None}),
    "min_length": lambda p: ({"min_length": 8}, {"eos_token_id": [row[2] for row in p]}),
    "min_new_tokens before min_length": lambda p: (
        {"min_new_tokens": 1},
        {"min_length": 99, "eos_token_id": [row[2] for row in p]},
    ),
    "max_new_tokens before max_length": lambda _: ({"max_new_tokens": 3}, {"max_length": 2}),
    "no_repeat_ngram_size 1": lambda _: ({"no_repeat_ngram_size": 1}, {"max_new_tokens": 60}),
    "no_repeat_ngram_size 2": lambda _: ({"no_repeat_ngram_size": 2}, {"max_new_tokens": 200}),
    "no_repeat_ngram_size 3": lambda _: (
        {"no_repeat_ngram_size": 3},
        {"max_new_tokens": 40, "suppress_tokens": [*range(7), *range(17, models.VOCABULARY)]},
    ),
    "suppress_tokens": lambda p: ({"suppress_tokens": [p[0][0], p[1][4], 10**6]}, {}),
    "begin_suppress_tokens": lambda p: ({"begin_suppress_tokens": [p[0][0], p[1][1], p[2][0]]}, {}),
    "begin_suppress_tokens after a forced BOS": lambda p: (
        {"begin_suppress_tokens": [p[0][0], p[0][1], p[1][0]]},
        {"forced_bos_token_id": p[0][0]},
    ),
    "bad_words_ids": lambda p: (
        {"bad_words_ids": [[p[0][3]], p[1][2:5], [9, p[3][0]], [p[2][6]], [5] * 30]},
        {"eos_token_id": p[2][6]},
    ),
    "forced_bos_token_id": lambda _: ({"forced_bos_token_id": 17}, {}),
    "forced_eos_token_id": lambda _: ({"forced_eos_token_id": 2}, {"min_new_tokens": 99}),
    "forced_eos_token_id at max_length": lambda _: (
        {"forced_eos_token_id": [30, 20, 10]},
        {"max_length": 13, "max_new_tokens": None, "suppress_tokens": [10]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_greedy_tokens_are_transformers(generate, llama_with, plain, case):
    tested, beside = CASES[case](plain)
    without = reference(llama_with(BRIEF | beside))
    folder = llama_with(BRIEF | beside | tested)
    expected = reference(folder)
    assert expected != without
    assert new_tokens(generate(folder)) == expected


def test_flags_overrule_the_file(generate, llama_with):
    folder = llama_with({"max_length": 5, "no_repeat_ngram_size": 2, "eos_token_id": 2})
    for size in (0, 1):
        flags = {"max_new_tokens": 100, "no_repeat_ngram_size": size}
        assert new_tokens(generate(folder, **flags)) == reference(folder, **flags)
    hot = {"temperature": 9, "max_new_tokens": 100}
    assert new_tokens(generate(folder, min_p=1, **hot)) == reference(folder, max_new_tokens=100)


@pytest.mark.parametrize("within", [None, "text_config"])
def test_an_old_model_keeps_its_keys_in_config_json(generate, tmp_path, plain, within):
    keys = {"max_length": 15, "suppress_tokens": [plain[1][1]], "num_beams": 1}
    folder = models.copy(
        models.folder("llama"), tmp_path / "old", **({within: keys} if within else keys)
    )
    (folder / "generation_config.json").unlink()
    config = transformers.GenerationConfig.from_model_config(
        json.loads((folder / "config.json").read_text())
    )
    expected = reference(models.folder("llama"), generation_config=config)
    assert new_tokens(generate(folder)) == expected


def test_guesses_and_batches_change_nothing(generate, llama_with, plain, tmp_path):
    keys = {"max_length": 70, "min_length": 30, "no_repeat_ngram_size": 3, "forced_eos_token_id": 2}
    keys |= {"do_sample": True, "min_p": 0.3, "typical_p": 0.8, "bad_words_ids": [plain[1][:2]]}
    folder = llama_with(keys | {"begin_suppress_tokens": [plain[2][0]]})
    alone = generate(folder, draft="none", batch_size=1).stdout
    report = tmp_path / "report.json"
    for flags in ({}, {"draft": models.folder("llama")}):
        assert generate(folder, report=report, **flags).stdout == alone
        assert json.loads(report.read_text())["guesses"] > 0


def test_stop_strings_end_rows_where_transformers_does(generate, model, tmp_path):
    folder = configured(model, tmp_path / "m", {"max_new_tokens": 40})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    letters = tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    keys = {"max_new_tokens": 40, "suppress_tokens": sorted({*range(256)} - {*letters})}
    prompts = [{"input_ids": tokenizer.encode(text)} for text in ("Once upon", "It was", "Why")]
    texts = tokenizer.batch_decode(reference(configured(model, folder, keys), prompts))
    # The last is a special token, which has no text in the output.
    keys["stop_strings"] = [texts[0][5:8], "was" + texts[1][0], texts[2][2]]
    tokenizer.add_special_tokens({"additional_special_tokens": [texts[2][2]]})
    configured(model, folder, keys)
    tokenizer.save_pretrained(folder)
    result = generate(folder, prompts)
    assert new_tokens(result) == reference(folder, prompts, tokenizer=tokenizer)
    assert {row["finish_reason"] for row in result.rows} == {"stop"}
    assert not any(
        stop in row["generated_text"] for stop in keys["stop_strings"] for row in result.rows
    )
    assert {len(ids) for ids in new_tokens(generate(folder, prompts, stop="0"))} == {40}


def test_a_prompt_that_fills_max_length_is_an_error_of_its_row(generate, llama_with):
    folder = llama_with({"max_length": 9})
    result = generate(folder, status=1)
    assert new_tokens(result) == [*reference(folder, PROMPTS[:2]), [], []]
    assert ":3: a prompt has 9 tokens" in result.rows[2]["error"]
    assert "--max-new-tokens" in errors_in(result.stderr)[0]


def test_a_row_that_max_length_refuses_has_one_error_field(generate, llama_with):
    rows = [{"input_ids": [5] * tokens, "error": "mine"} for tokens in (8, 9)]
    result = generate(llama_with({"max_length": 9}), rows, status=1)
    assert [row["error"] == "mine" for row in result.rows] == [True, False]
    assert result.stdout.count('"error":') == 2


@pytest.mark.parametrize(
    ("context", "max_length"), [(131072, 400), (131072, 4200), (500, 131072), (500, 10**30)]
)
def test_max_length_lifts_the_default_bound(generate, tmp_path, context, max_length):
    source = models.folder("llama", max_position_embeddings=context)
    folder = configured(source, tmp_path / "long", {"max_length": max_length})
    flags = {"ignore_eos": True, "memory": "64MiB", "threads": 1}
    result = generate(folder, PROMPTS[1:2], **flags)
    room = max_length - len(PROMPTS[1]["input_ids"])
    asked = generate(source, PROMPTS[1:2], max_new_tokens=min(room, context), **flags)
    assert result.stdout == asked.stdout
    assert len(new_tokens(result)[0]) >= min(room, context - len(PROMPTS[1]["input_ids"]))
    assert ("the plan keeps room" in result.stderr) == (max_length > 4096)


ACTIVE = {
    "num_beams": 4,
    "num_return_sequences": 2,
    "constraints": [{}],
    "force_words_ids": [[5]],
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "guidance_scale": 1.5,
    "sequence_bias": [[[5], -1.0]],
    "encoder_repetition_penalty": 1.2,
    "encoder_no_repeat_ngram_size": 2,
    "exponential_decay_length_penalty": [2, 1.5],
    "watermarking_config": {"bias": 2.0},
    "token_healing": True,
    "max_time": 5,
    "cache_implementation": "quantized",
}


def test_keys_that_would_act_are_refused_until_set_aside(generate, llama_with, plain):
    folder = llama_with(BRIEF | ACTIVE)
    refusal = generate(folder, status=1)
    assert not refusal.stdout
    (keys,) = re.findall(r"--ignore-generation-keys (\S+)", refusal.stderr)
    assert set(keys.split(",")) == set(ACTIVE)
    assert new_tokens(generate(folder, ignore_generation_keys=keys)) == plain
    fewer = generate(folder, ignore_generation_keys=keys.replace("max_time", "max"), status=1)
    assert "sets max_time, which" in fewer.stderr


def test_a_key_is_refused_only_in_the_mode_that_it_acts_in(generate, llama_with):
    folder = llama_with(BRIEF | {"penalty_alpha": 0.6, "top_h": 0.5})
    assert "sets penalty_alpha, which" in generate(folder, status=1).stderr
    assert "sets top_h, which" in generate(folder, temperature=1, status=1).stderr
    generate(folder, top_k=1)


def test_python_sets_keys_aside_for_one_call(open_engine, llama_with, plain):
    import overspill

    folder = llama_with(BRIEF | {"num_beams": 2, "suppress_tokens": plain[0]})
    engine = open_engine(folder, opener=overspill.init_inference)
    rows = engine.generate(PROMPTS, ignore_generation_keys=["num_beams", "suppress_tokens"])
    assert [row["token_ids"] for row in rows] == plain
    with pytest.raises(overspill.OverspillError, match="num_beams"):
        engine.generate(PROMPTS)


def test_only_keys_that_transformers_does_not_know_are_named(generate, llama_with, plain):
    config = transformers.GenerationConfig
    idle = {"length_penalty": 2.0, "early_stopping": True, "min_p": 0.5, "bad_words_ids": []}
    defaults = config._get_default_generation_params() | idle | BRIEF
    result = generate(llama_with(defaults | {"temprature": 2, "chat_format": "chatml"}))
    assert new_tokens(result) == plain
    assert "ignored: temprature (did you mean temperature?), chat_format\n" in result.stderr

    # Any value will do: whatever is refused is set aside, as the message asks.
    every = dict.fromkeys(config().to_dict(), 1)
    every |= {
        "bad_words_ids": [[1]],
        "stop_strings": [],
        "suppress_tokens": [5],
        "begin_suppress_tokens": [5],
    }
    refusal = generate(llama_with(every), status=1)
    (keys,) = re.findall(r"--ignore-generation-keys (\S+)", refusal.stderr)
    assert "unknown" not in generate(llama_with(every), ignore_generation_keys=keys).stderr


@pytest.mark.parametrize(
    "keys",
    [
        {"max_length": "long"},
        {"suppress_tokens": ["a"]},
        {"bad_words_ids": [5]},
        {"stop_strings": [""]},
        {"stop_strings": ["a"] * 17},
        {"min_p": 2, "do_sample": True},
    ],
    ids=json.dumps,
)
def test_a_broken_value_is_named(generate, llama_with, keys):
    complaint = generate(llama_with(keys), status=1).stderr
    assert f"generation_config.json: {next(iter(keys))} is " in complaint


def test_ranks_compare_their_keys(on, tmp_path):
    for rank in range(2):
        keys = BRIEF | {"bad_words_ids": [[[5, 6], [7]], [[5], [6, 7]]][rank]}
        configured(models.folder("llama"), tmp_path / f"host{rank}/model", keys)
    data = models.write_rows(tmp_path / "rows.jsonl", PROMPTS)
    result = on(2, each=f"cd {tmp_path}/host$RANK")("generate", "model", "--input", data, status=1)
    assert "differ in their generation settings" in result.stderr
