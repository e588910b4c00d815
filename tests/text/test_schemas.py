"""Output under a JSON schema, judged by the jsonschema package and by Pydantic."""

import datetime
import enum
import json
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import models
import pydantic
import pytest
import torch
import transformers
from command import Command, errors_in, json_lines
from vocabularies import byte_tokenizer


class Colour(enum.Enum):
    RED = "red"
    ROSE = 'ro"sé'


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(gt=0, le=9)]


class Dog(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    kind: Literal["dog"]
    colour: Colour = pydantic.Field(description="Of its coat")
    friend: "Dog | None" = None


class Owner(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(min_length=1, max_length=5)]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    born: datetime.date
    seen: datetime.datetime | None = None
    key: uuid.UUID
    share: Annotated[float, pydantic.Field(gt=0, lt=1)]
    place: tuple[int, bool]


def of(kind, **keywords):
    return {"type": kind, **keywords}


SHORT = of("string", maxLength=3)
TREE = of("array", items={"anyOf": [{"$ref": "#"}, of("null")]}, maxItems=2)
# A schema, values that it must allow, and texts that it must not.
CASES = [
    (of("string"), ["", 'a"\\\n\x00é世🙂', "x" * 40], ['"\\ud83d"', '"\\ude42"', '"\n"', '"\\x"']),
    (of("string", minLength=2, maxLength=3), ["🙂🙂", "a\nc"], ['"a"', '"abcd"']),
    (of("number"), [0, -1.5e-7, 10**15], ["01", "1.", "-", "1e", "NaN", "+1"]),
    (of("integer", minimum=-12, maximum=130), [-12, 0, 13, 130], ["-13", "131", "1.5", "-0"]),
    (of("integer", exclusiveMinimum=99.5), [100, 10**18], ["99", "9", "-100"]),
    (of("integer", minimum=2**53 + 1, maximum=2**53 + 1), [2**53 + 1], [str(2**53)]),
    (of("number", exclusiveMinimum=0, maximum=0.1), [0.1, 0.001], ["0", "0.0", "0.11", "1"]),
    (of("number", minimum=-2.5, exclusiveMaximum=-0.25), [-2.5, -1, -0.3], ["-0.25", "-2.51"]),
    ({"enum": [1, 12, "1", None, [1], "a", "ab", True]}, [1, 12, "ab", None], ["2", '"b"']),
    (of("string", enum=["a", 1, "long"], maxLength=2), ["a"], ["1", '"long"']),
    (of("array", items={"enum": [12, 1]}, minItems=2, maxItems=3), [[1, 12], [12, 1, 1]], ["[1]"]),
    (of(["boolean", "null", "integer"], maximum=3), [True, None, -7], ["4", '"a"']),
    (of("array", prefixItems=[SHORT, {"const": 2}], items=False), [[], ["a", 2]], ['["a",2,2]']),
    (of("object"), [{}, {"a": [1, {"b": None}], "": "é"}], ["[]", '{"a":1,}', "{1:2}"]),
    (
        of(
            "object",
            properties={"a": SHORT, "ab": of("null"), "no": False, "c": of("boolean")},
            required=["ab"],
            additionalProperties=of("integer"),
        ),
        [{"ab": None}, {"a": "", "ab": None, "c": True, "abc": 1, "n": 2}],
        ["{}", '{"ab":null,"a":1}', '{"ab":null,"\\u0061":1}', '{"ab":null,"no":1}'],
    ),
    (of("object", required=["x"], additionalProperties=SHORT), [{"x": "", "y": ""}], ['{"y":""}']),
    (
        of("object", properties={"a": SHORT, "b": SHORT})
        | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": ""}, {"b": ""}, {"a": "", "b": ""}],
        ["{}"],
    ),
    (
        {"$defs": {"a/b": of("integer", minimum=1)}, "$ref": "#/$defs/a~1b", "maximum": 2},
        [1, 2],
        ["0", "3"],
    ),
    (TREE, [[[[], None], [None]], json.loads("[" * 32 + "]" * 32)], ["[1]", "[" * 33 + "]" * 33]),
    (
        of("array", items={"anyOf": [of("integer"), of("number"), {"enum": [1]}]}, maxItems=12),
        [[1] * 11 + [0.5]],
        ["[1,]"],
    ),
    (of("string", format="date"), ["2024-02-29", "1999-12-31"], ['"2100-02-29"', '"2023-00-01"']),
    (Owner.model_json_schema(), [], ["{}"]),
]
# Tokens that span the parts of JSON, and parts of characters.
PIECES = ['{"', '":', '": "', '",', '", "', '"}', '"]', "},", "]]", "[[", "\n  ", "    ", "null"]
PIECES += ["true", "12", "00", "-1", ".5", "\\u", "\\ud83d", "\\n", "ab", "abcd", "é", "世", "🙂"]
PIECES += ["a>", ",\n", '1,"', '""']


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    target = tmp_path_factory.mktemp("schemas") / "model"
    models.copy(models.folder("llama", vocab_size=320), target, max_position_embeddings=1024)
    words = byte_tokenizer()
    spell = lambda text: "".join(words.encode(text).tokens)  # noqa: E731
    saved = json.loads(words.to_str())
    for piece in [*map(spell, PIECES), spell("世")[:2], spell('世"')[1:], spell("🙂a")[2:]]:
        saved["model"]["vocab"][piece] = len(saved["model"]["vocab"])
    words = type(words).from_str(json.dumps(saved))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.save_pretrained(target)
    (target / "generation_config.json").write_text(f'{{"eos_token_id": {tokenizer.eos_token_id}}}')
    return target


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module")
def force(build, overspill, folder, tokenizer):
    """The driver's rows, for texts that are cut into tokens at random."""
    vocabulary, rng = tokenizer.get_vocab(), random.Random(0)

    def cut(text):
        rest, ids = "".join(tokenizer.tokenize(text)), []
        while rest:
            piece = rng.choice([rest[:n] for n in range(1, 7) if rest[:n] in vocabulary])
            rest, ids = rest[len(piece) :], [*ids, vocabulary[piece]]
        return [*ids, tokenizer.eos_token_id]

    def run(pairs):
        rows = [
            {"prompt": "a", "folder": str(folder), "json_schema": schema, "forced": cut(text)}
            for schema, text in pairs
        ]
        return Command(build / "tests/drive_replies", overspill.cache)(input=json_lines(rows)).rows

    return run


def is_valid(schema, text):
    def refuse(constant):
        raise ValueError(constant)

    checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    try:
        value = json.loads(text, parse_constant=refuse)
        json.dumps(value, ensure_ascii=False).encode()  # fails for half a surrogate pair
    except ValueError:
        return False
    return checker.is_valid(value)


def test_valid_values_are_allowed_in_the_usual_styles(force):
    styles = [{}, {"separators": (",", ":")}, {"indent": 2, "ensure_ascii": False}, {"indent": 4}]
    pairs = [
        (schema, json.dumps(value, **style))
        for schema, values, _ in CASES
        for value in values
        for style in styles
    ]
    for (schema, text), row in zip(pairs, force(pairs), strict=True):
        assert is_valid(schema, text)
        assert (row["finish_reason"], row["generated_text"]) == ("stop", text)


def test_other_texts_and_long_gaps_are_not(force):
    pairs = [(schema, text) for schema, _, texts in CASES for text in texts]
    pairs += [(TREE, text) for text in ["   []", "[  ]", "[\n\n]", "[\n" + " " * 5 + "]"]]
    for (_, text), row in zip(pairs, force(pairs), strict=True):
        assert (row["finish_reason"], row["generated_text"]) != ("stop", text)


def test_a_random_model_writes_valid_json(paced, folder, tokenizer):
    ends = {str(i): 3 for text, i in tokenizer.get_vocab().items() if text[0] in '"]},'}
    rows = [
        {"prompt": f"{i}", "json_schema": schema, "logit_bias": ends}
        for i, (schema, _, _) in enumerate(CASES)
    ]
    flags = {"temperature": 1, "top_k": 0, "num_return_sequences": 16, "max_new_tokens": 400}
    words = ["generate", folder, "--input", "-"]
    results = paced(*words, input=json_lines(rows), **flags).rows
    finished = [row for row in results if row["finish_reason"] == "stop"]
    assert {row["prompt"] for row in finished} == {row["prompt"] for row in rows}
    for row in finished:
        assert is_valid(row["json_schema"], row["generated_text"]), row
        assert "\ufffd" not in row["generated_text"]
    for row in finished[-8:]:
        Owner.model_validate_json(row["generated_text"])
    alone = paced(*words, input=json_lines(rows[-4:]), draft="none", batch_size=1, **flags)
    assert alone.rows == results[-64:]


@pytest.mark.parametrize("sampled", [{}, {"temperature": 2, "top_k": 3, "top_p": 0.9}])
def test_choice_is_that_of_masked_logits(open_engine, folder, tokenizer, sampled):
    values = ["ab", "abcd12", "b", 12, None]
    gaps = ["", " ", "\n", "  ", " \n", "\n ", "\n\n"]
    language = [gap + json.dumps(value) for gap in gaps for value in values]
    language += [gap + f"12{end}" for gap in gaps for end in ["$", "\n"]]
    texts = [tokenizer.decode([i]).replace("$", "?") or "?" for i in range(320)]
    texts[tokenizer.eos_token_id] = "$"
    engine, model = open_engine(folder, dtype="f32"), models.load(folder)
    prompts = [{"input_ids": [i, 7], "seed": i} for i in range(12)]
    for row in engine.generate(prompts, json_schema={"enum": values}, **sampled):
        for at, token in enumerate(row["token_ids"]):
            ids, text = (
                row["input_ids"] + row["token_ids"][:at],
                tokenizer.decode(row["token_ids"][:at]),
            )
            banned = [
                i for i in range(320) if not any(s.startswith(text + texts[i]) for s in language)
            ]
            if sampled and not at:  # the same random number, without a schema
                free = {"input_ids": ids, "seed": row["seed"], "suppress_tokens": banned}
                assert engine.generate(free, max_new_tokens=1, **sampled)[0]["token_ids"] == [token]
            logits = model(torch.tensor([ids])).logits[0, -1].detach()
            assert row["logprobs"][at] == pytest.approx(
                logits.log_softmax(0)[token].item(), abs=1e-5
            )
            logits[banned] = -torch.inf
            assert token in logits.topk(sampled.get("top_k", 1)).indices
            assert token not in banned


def test_a_pydantic_class_and_any_object(open_engine, folder):
    engine = open_engine(folder, dtype="f32")
    Cat.model_validate_json(engine.generate("a", json_schema=Cat)[0]["generated_text"])
    row = {"prompt": "a", "response_format": {"type": "json_object"}}
    assert engine.generate(row, json_schema=Cat)[0]["generated_text"].lstrip().startswith("{")


LOOP = {"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}, SHORT]}}, "$ref": "#/$defs/a"}


def test_what_cannot_be_enforced_is_named(force):
    refusals = [
        (
            of("object", properties={"a": of("string", pattern="x")}),
            'at /properties/a: the keyword "pattern"',
        ),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"not": {}}}}, 'at /$defs/a: the keyword "not"'),
        (of("array", uniqueItems=True), '"uniqueItems" is not supported'),
        (of("string", format="email"), '"format" email'),
        ({"oneOf": [SHORT, SHORT]}, '"oneOf"'),
        ({"allOf": [SHORT, SHORT]}, '"allOf"'),
        ({"maxLength": 1, "anyOf": [SHORT]}, '"maxLength" cannot be combined'),
        ({"$ref": "other.json#/a"}, "no place in this schema"),
        (of("text"), "no type of JSON"),
        (of("string", minLength=-1), '"minLength" must be'),
        (of("integer", minimum=0.2, maximum=0.8), "no value satisfies"),
        (of("object", properties={"a": {"$ref": "#"}}, required=["a"]), "no value satisfies"),
        (LOOP, "leads back to itself"),
        ({"$ref": "#", "type": "string"}, "too large"),
        ({"anyOf": [SHORT] * 129}, "more than 128 alternatives"),
        ({"description": "x" * 2**18}, "longer than 262144 bytes"),
    ]
    for (_, cause), row in zip(refusals, force((s, "") for s, _ in refusals), strict=True):
        assert cause in row["error"]


def test_the_flag_names_a_file(overspill, folder, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text("\ufeff" + json.dumps({"const": "é"}, indent=1))
    assert overspill("generate", folder, prompt="a", json_schema=path).stdout.strip() == '"é"'
    overspill("generate", folder, prompt="a", json_schema=path, output=path, status=2)
    path.write_text('{"multipleOf": 2}')
    said = overspill("generate", folder, prompt="a", json_schema=path, status=1).stderr
    assert '"multipleOf" is not supported' in errors_in(said)[0]
