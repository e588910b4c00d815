"""The tokenizer in a GGUF file against tokenizers and sentencepiece, where llama.cpp agrees with
them, and against llama.cpp's rules where it does not."""

import functools
import json
import random

import gguf_models
import models
import pytest
import sentencepiece
import vocabularies
from command import json_lines
from gguf_files import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    letters,
    pair_keys,
    text_keys,
    write,
)
from tokenizer_driver import Driver
from tokenizers import Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as pre


@pytest.fixture
def holding(build, tmp_path):
    """The driver, on a file with these keys."""

    def make(keys):
        (path,) = write(tmp_path / "m.gguf", keys)
        return Driver(build / "tests/drive_tokenizer", path)

    return make


def ids_of(ours, text, **request):
    return ours.ask([{"text": text, **request}])[0]["ids"]


def bare(reference):
    return lambda text: reference.encode(text, add_special_tokens=False).ids


# ---- Byte-level BPE

# The patterns as the models' own tokenizer.json files have them.
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SUFFIX, LEAD, BLANKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"[^\r\n\p{L}\p{N}]?",
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def gpt4(digits, marks=""):
    words = rf"{SUFFIX}|{LEAD}[\p{{L}}{marks}]+"
    return rf"{words}|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{BLANKS}"


def cased(suffix, digits):
    words = f"{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"


DEEPSEEK = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
)
ORIGINALS = {
    "gpt-2": [GPT2],
    "olmo": [GPT2],
    "smollm": [r"\p{N}", GPT2],
    "refact": [r"\p{N}", GPT2],
    "llama-bpe": [gpt4(r"\p{N}{1,3}")],
    "glm4": [gpt4(r"\p{N}{1,3}")],
    "dbrx": [gpt4(r"\p{N}{1,3}")],
    "qwen2": [gpt4(r"\p{N}")],
    "qwen35": [gpt4(r"\p{N}", r"\p{M}")],
    "tekken": [cased("", r"\p{N}")],
    "gpt-4o": [cased(SUFFIX + "?", r"\p{N}{1,3}")],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        DEEPSEEK + rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{BLANKS}",
    ],
    "bloom": [r" ?[^(\s|[.,!?…。，、।۔،])]+"],
    "falcon": [r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]"],
}
WHOLE_WORDS = {"llama-bpe", "glm4", "tekken"}


@functools.cache
def unsplit():
    """Trained on whole texts, so that any wrong cut shows. Some tokens are only found whole."""
    tokenizer = vocabularies.byte_level([pre.Split("\0", "isolated")], ["<|go|>", "<|stop|>"])
    tokenizer.add_tokens(["<think>"])
    saved = json.loads(tokenizer.to_str())
    del saved["model"]["merges"][-150:]
    return saved


@pytest.mark.parametrize("name", ORIGINALS)
def test_byte_level_ids_and_text(holding, name):
    saved = unsplit()
    saved["model"]["ignore_merges"] = name in WHOLE_WORDS
    reference = Tokenizer.from_str(json.dumps(saved))
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in ORIGINALS[name]]
    reference.pre_tokenizer = pre.Sequence([*splits, pre.ByteLevel(False, use_regex=False)])
    ours = holding(pair_keys(reference, pre=name))
    texts = [text.replace("ſ", "") for text in vocabularies.texts(150, ["<|go|>", "<think>"])]
    if name in ("tekken", "gpt-4o"):  # llama.cpp knows the case of ASCII letters alone
        texts = [
            "".join(c for c in text if c.isascii() or c.lower() == c.upper()) for text in texts
        ]
    texts += [unit * 3001 + "x" for unit in ["A", "a", " ", "7", "語", "\n"]]
    ours.check_ids(texts, bare(reference))
    rows = [bare(reference)(text) for text in texts]
    assert ours.decode(rows) == texts
    assert ours.decode(rows, skip_special=True) == reference.decode_batch(rows, True)


OTHERS = """afmoe chameleon deepseek-coder deepseek-llm default exaone-moe flint jais-2 k2-horizon
kimi-k2 laguna minicpm5 seed-coder spark2_5 superbpe tekken-num3 tiny_aya ufakzeka viking youtu
zonos3 gpt-4o""".split()  # noqa: SIM905


def test_long_runs_take_little_stack_and_work(holding):
    reference = Tokenizer.from_str(json.dumps(unsplit()))
    texts = [unit * 20_000 + "x" for unit in ["A", " ", "7", "語", "a ", "\u0301"]]
    for name in OTHERS:
        ours = holding(pair_keys(reference, pre=name))
        ours.line = ["prlimit", "--stack=262144", "--cpu=5", "--core=0", *ours.line]
        replies = ours.ask([{"text": text, "repeat": 1} for text in texts])
        assert all(reply["count"] > 500 for reply in replies), name


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama-bpe", ["111", "111", "1"]),
        ("tekken-num3", ["1", "111", "111"]),
        ("afmoe", ["1", "111", "111"]),
        ("superbpe", ["1", "111", "111"]),
    ],
)
def test_how_digits_are_grouped(holding, name, words):
    tokens = ["1", "11", "111", "1111"]
    ours = holding(letters(*tokens, merges=["1 1", "11 11", "11 1"], pre=name))
    assert [tokens[i - 4] for i in ids_of(ours, "1" * 7)] == words


def test_no_merge_makes_a_control_token_of_plain_text(holding):
    ours = holding(letters(token_type=[NORMAL, NORMAL, CONTROL, CONTROL]))
    assert [ids_of(ours, "ab"), ids_of(ours, "ab", plain=[0, 2])] == [[2], [0, 1]]


def test_llama_cpps_own_rules_for_merges(holding):
    merges = ["a b", "b c", "a b", "x y", "nonsense"]
    ours = holding(letters("c", "bc", merges=merges))
    assert ids_of(ours, "abc") == [2, 4]  # a repeated merge keeps its first rank
    assert ids_of(ours, "azb") == [0, 1]  # a byte that has no token still parts its neighbours


def test_the_longer_of_two_added_tokens_wins(holding):
    types = [NORMAL] * 3 + [CONTROL] + [USER_DEFINED] * 4
    ours = holding(letters("aa", "aaa", "abbb", "bbaaa", token_type=types))
    assert ids_of(ours, "aaabbb") == [4, 6]
    assert ids_of(ours, "aaabbbaaa") == [5, 1, 7]


def test_types_decide_what_is_found_and_written(holding):
    types = [NORMAL] * 3 + [CONTROL, USER_DEFINED, UNUSED]
    ours = holding(letters("Ġé", "[PAD5]", token_type=types))
    assert ids_of(ours, "<stop>Ġé[PAD5]") == [3, 4]
    assert ids_of(ours, "<stop>Ġé", plain=[0, 10]) == [4]
    assert ours.decode([[3, 4, 5, 0]]) == ["<stop>Ġéa"]
    assert ours.decode([[3, 4, 5, 0]], skip_special=True) == ["Ġéa"]


# ---- SentencePiece, and Gemma 4


def pieces(**options):
    model = vocabularies.sentencepiece_model(**options)
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = range(len(reference))
    kinds = {UNKNOWN: reference.is_unknown, CONTROL: reference.is_control, BYTE: reference.is_byte}
    return reference, text_keys(
        model="llama",
        tokens=[reference.id_to_piece(i) for i in ids],
        scores=[reference.get_score(i) for i in ids],
        token_type=[next((kind for kind, test in kinds.items() if test(i)), NORMAL) for i in ids],
    )


@pytest.mark.parametrize("prefix", [None, False])
def test_sentencepiece_ids_and_text(holding, prefix):
    options = {} if prefix is None else {"add_dummy_prefix": False, "split_by_whitespace": False}
    reference, keys = pieces(**options)
    ours = holding(keys | text_keys(add_space_prefix=prefix))
    texts = vocabularies.texts(300, ["the"])
    ours.check_ids(texts, reference.encode)
    assert (ours.facts["before"], ours.facts["after"], ours.facts["eos"]) == ([1], [], 2)
    rows = reference.encode(texts)
    assert ours.decode(rows) == reference.decode(rows)
    assert ids_of(ours, "the</s> of") == [*reference.encode("the"), 2, *reference.encode(" of")]


@pytest.mark.parametrize(("name", "kept"), [("Phi-3.5 mini", ""), ("Llama", " \n")])
def test_phi3s_tokens_take_the_blanks_after_them(holding, name, kept):
    reference, keys = pieces()
    ours = holding(keys | {"general.name": name})
    expected = [2, *reference.encode(kept + "\xa0the"), 1, *reference.encode(" \nthe")]
    assert ids_of(ours, "</s> \n\xa0the<s> \nthe") == expected


def test_gemma4(holding):
    reference = vocabularies.converted(strip=False, split_by_whitespace=False)
    reference.normalizer = normalizers.Replace(" ", "▁")
    reference.pre_tokenizer = pre.Split(Regex(r"\n+"), "isolated")
    reference.add_tokens(["<|channel>"])
    keys = pair_keys(reference, model="gemma4", bos_token_id=1, add_bos_token=False)
    keys["tokenizer.ggml.tokens"].append("\n" * 9)
    keys["tokenizer.ggml.token_type"].append(NORMAL)
    ours = holding(keys)
    texts = vocabularies.texts(300, ["<s>", "<|channel>"])
    ours.check_ids(texts, bare(reference))
    assert ours.facts["before"] == [1]
    rows = [bare(reference)(text) for text in texts]
    assert ours.decode(rows) == reference.decode_batch(rows, False)
    assert ids_of(ours, "\n" * 9) == [reference.get_vocab_size()]
    assert ours.decode([bare(reference)("<|channel>")], skip_special=True) == [""]


# ---- Roles


@pytest.mark.parametrize(
    ("keys", "before", "after"),
    [
        ({}, [], []),
        ({"pre": "llama-bpe"}, [1], []),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, [], [3]),
        ({"add_bos_token": True}, [1], []),
        ({"add_bos_token": True, "bos_token_id": -1}, [], []),
    ],
)
def test_what_surrounds_a_text(holding, keys, before, after):
    ours = holding(letters(**{"bos_token_id": 1} | keys))
    ours.ask([])
    assert (ours.facts["before"], ours.facts["after"]) == (before, after)


GLM = {"eot_token_id": 4, "eom_token_id": 5, "fim_pad_token_id": 0}


@pytest.mark.parametrize(
    ("tokens", "keys", "ends", "controls"),
    [
        ("<|im_start|> <|im_end|> <|fim_prefix|> <|fim_pad|>", {}, [5, 7], [5, 6, 7]),
        ("<|user|> <|observation|> <|fim_pad|>", GLM, [0, 4, 5], []),
        ("<|end|>", {}, [4], [4]),
        ("<|end|> <|return|> <|call|>", {"eot_token_id": 4}, [5, 6], [4, 5, 6]),
        ("</s> <turn|> <|tool_response>", {}, [5, 6], [5, 6]),
    ],
)
def test_tokens_that_are_known_by_their_spelling(holding, tokens, keys, ends, controls):
    ours = holding(letters(*tokens.split(), **keys))
    assert [i for i in ids_of(ours, tokens) if i >= 4] == controls
    assert sorted(ours.facts["ends"]) == sorted([3, *ends])


# ---- Through the command


def tokenized(overspill, path, rows, **flags):
    return overspill("tokenize", path, "--input", "-", input=json_lines(rows), **flags)


@pytest.mark.parametrize("opening", ["{{ bos_token }}", ""])
def test_chat_templates(overspill, tmp_path, opening):
    """llama.cpp drops a template's own BOS, and then adds the vocabulary's."""
    turns = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    keys = letters("<|im_end|>", "<s>", bos_token_id=5, add_bos_token=True)
    keys["tokenizer.ggml.token_type"][5] = CONTROL
    keys["tokenizer.chat_template"] = opening + turns
    keys["tokenizer.chat_template.tool_use"] = (
        "{{ bos_token + eos_token }}{{ tools[0].function.name }}" + turns
    )
    (path,) = write(tmp_path / "m.gguf", keys)
    chat = [{"role": "user", "content": "a<|im_end|>"}, {"role": "assistant", "content": "ab"}]
    tools = [{"type": "function", "function": {"name": "f"}}]
    rows = [{"messages": chat}, {"messages": chat, "tools": tools}, {"text": "<s>a"}]
    usual, with_tools, text = tokenized(overspill, path, rows).rows
    assert usual == {"input_ids": [5, 0, 4, 2, 4], "labels": [-100, -100, -100, 2, 4]}
    assert with_tools["input_ids"] == [5, 3, 0, 4, 2, 4]
    assert text["input_ids"] == [5, 0, 3]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"pre": "qwen9"},
            'pre-tokenizer is "qwen9", which Overspill does not know; name the original',
        ),
        ({"model": "t5"}, 'of the kind "t5", which Overspill does not know; name the original'),
        ({"merges": None}, "has no merges"),
        ({"model": "none", "tokens": None}, 'rows must hold "input_ids"'),
    ],
)
def test_ids_need_no_tokenizer(overspill, tmp_path, keys, message):
    (path,) = write(tmp_path / "m.gguf", letters(**keys))
    assert message in tokenized(overspill, path, [{"text": "ab"}], status=1).stderr
    assert tokenized(overspill, path, [{"input_ids": [1, 0]}]).rows[0]["input_ids"] == [1, 0]
    (other,) = write(tmp_path / "other.gguf", letters())
    assert tokenized(overspill, path, [{"text": "ab"}], tokenizer=other).rows[0]["input_ids"] == [
        2,
        3,
    ]


def test_generation_follows_the_metadata(overspill, tmp_path):
    model = models.load(gguf_models.folder("llama"))
    names = [f"t{i}" for i in range(model.config.vocab_size)]

    def generate(tokens=names, general=(), **keys):
        keys = text_keys(model="llama", tokens=tokens, eos_token_id=0, **keys) | dict(general)
        path = gguf_models.write(model, tmp_path / "m.gguf", keys=keys)
        rows = json_lines([{"input_ids": [3, 4, 5]}])
        return overspill("generate", path, "--input", "-", input=rows, max_new_tokens=6).rows[0]

    first, *_ = greedy = generate()["token_ids"]
    assert generate()["generated_text"] == "".join(names[i] for i in greedy)
    ended = generate([*names[:first], "<|im_end|>", *names[first + 1 :]])
    assert (ended["token_ids"], ended["generated_text"]) == ([first], "")
    assert first not in generate(suppress_tokens=[first])["token_ids"]
    hot = {"general.sampling.temp": 50.0}
    assert generate(general=hot)["token_ids"] != greedy
    assert generate(general=hot | {"general.sampling.top_k": 1})["token_ids"] == greedy


def test_a_file_that_names_no_pre_tokenizer_gets_a_notice(overspill, tmp_path):
    (path,) = write(tmp_path / "m.gguf", letters("1", "11", merges=["1 1"], pre=None))
    done = tokenized(overspill, path, [{"text": "1111"}])
    assert done.rows[0]["input_ids"] == [5, 4, 4, 3]  # digits go in threes
    assert "names no pre-tokenizer" in done.stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"token_type": [1]}, "token_type has 1 items for 4 tokens"),
        ({"model": "llama", "scores": ["a"] * 4}, "scores is not a list of numbers"),
        ({"tokens": [1, 2]}, "tokens is not a list of texts"),
        ({"tokens": ["a" * 4097] * 4}, "longer than 4096 bytes"),
        ({"add_bos_token": "yes"}, "add_bos_token"),
    ],
)
def test_damaged_vocabularies(holding, keys, message):
    assert message in holding(letters(**keys)).refusal()


@pytest.mark.memory
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_loading_stays_within_its_stated_memory(holding, kind):
    rng = random.Random(0)
    tokens = dict.fromkeys(map(str, range(10)))
    merges = []
    while len(tokens) < 60_000:
        merges.append(f"{rng.randrange(1000)} {rng.randrange(1000)}")
        tokens[merges[-1].replace(" ", "")] = None
    ours = holding(letters(*tokens, model=kind, merges=merges))
    ours.ask([])
    assert ours.facts["measured_held_bytes"] <= ours.facts["held_bytes"]
    assert ours.facts["measured_peak_bytes"] <= ours.facts["peak_bytes"] <= 12 << 20
