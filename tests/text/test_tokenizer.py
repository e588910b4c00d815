"""The tokenizer against tokenizers, sentencepiece and transformers."""

import itertools
import json
import random
import re

import pytest
import sentencepiece
import transformers
import vocabularies
from tokenizer_driver import REAL, Driver
from tokenizers import Regex, normalizers, pre_tokenizers

MIB = 1 << 20
WORKER_BYTES, BYTES_PER_INPUT_BYTE = MIB, 64  # as tokenizer.h states them


@pytest.fixture
def ours(build, tmp_path):
    return Driver(build / "tests" / "drive_tokenizer", tmp_path)


def bare(reference):
    return lambda text: reference.encode(text, add_special_tokens=False).ids


def texts_for(reference, count):
    added = sorted(token.content for token in reference.get_added_tokens_decoder().values())
    return vocabularies.texts(count, [*added, "two words", "token", "caf\xe9"])


# ---- tokenizer.json


@pytest.mark.quick
@pytest.mark.parametrize("name", [*REAL, *vocabularies.NAMES])
def test_ids_and_decoded_text(ours, name):
    reference = ours.install(name)
    texts = texts_for(reference, 400)
    ours.check_ids(texts, bare(reference))
    assert ours.facts["size"] == reference.get_vocab_size()
    around = ours.facts["before"] + bare(reference)("the") + ours.facts["after"]
    assert around == reference.encode("the").ids
    rows = [reference.encode(text).ids for text in texts]
    assert ours.decode(rows) == reference.decode_batch(rows, False)
    skipped = ours.decode(rows, skip_special=True)
    if name == "flagged_markers":  # the reference forgets that it is special once it is "▁<n>"
        rows = [[id_ for id_ in row if id_ != reference.token_to_id("<n>")] for row in rows]
    assert skipped == reference.decode_batch(rows, True)


RUNS = ["a", " ", "\n", " \n", "7", "!", "the", "語", "😀", "\u0301\u0323", "<"]


@pytest.mark.parametrize("name", ["gpt2", "llama2", "qwen", "gemma3"])
def test_long_runs(ours, name):
    ours.check_ids([unit * 3001 + "x" for unit in RUNS], bare(ours.install(name)))


@pytest.mark.parametrize("name", ["gpt2", "llama2", "qwen", "gemma3"])
def test_long_runs_take_little_stack_and_far_from_quadratic_work(ours, name):
    """One run has 45 billion pairs. The limit is on CPU time, which a busy machine spares."""
    ours.install(name)
    ours.line = ["prlimit", "--stack=262144", "--cpu=15", "--core=0", *ours.line]
    replies = ours.ask([{"text": unit, "repeat": 300_000} for unit in RUNS])
    assert all(reply["count"] > 1000 for reply in replies)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split_behaviors(ours, behavior, invert):
    reference = ours.install("opt")
    for pattern in [" ", Regex(r"[e-t[\d-]]|\p{Han}|\u00e9"), Regex(r"\s*"), Regex(r"^\S|\S$")]:
        split = pre_tokenizers.Split(pattern, behavior, invert)
        marked = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)  # shows each cut
        reference.pre_tokenizer = pre_tokenizers.Sequence([split, marked])
        ours.write("tokenizer.json", reference.to_str())
        ours.check_ids(vocabularies.texts(30), bare(reference))


PROPERTIES = """Alpha Alnum Blank Cntrl Digit Graph Lower Print Punct Space Upper XDigit Word ASCII
Any Assigned Letter ^Letter Cased_Letter lowercase-letter Mark Number Decimal_Number Punctuation
Symbol Separator Other White_Space Emoji Greek Yi Lu""".split()  # noqa: SIM905


def test_properties_and_punctuation(ours):
    reference = ours.install("opt")
    text = (
        "".join(map(chr, range(1, 256)))
        + "ǅʰ\u0301\u0345αЖ٣\u1680\u200b\u2028—“€ⅣⒶ‿、ꀀ\ue000\uffff🙂"
    )
    patterns = [rf"\p{{{name}}}" for name in PROPERTIES] + [
        r"\P{Alnum}",
        r"[^\p{Graph}\P{Alpha}]|[\p{Blank}x]",
    ]
    splits = [pre_tokenizers.Split(Regex(pattern), "removed") for pattern in patterns]
    splits += [
        pre_tokenizers.Punctuation(),
        *map(pre_tokenizers.Punctuation, ["removed", "contiguous"]),
    ]
    for split in splits:
        marked = pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)
        reference.pre_tokenizer = pre_tokenizers.Sequence([split, marked])
        ours.write("tokenizer.json", reference.to_str())
        ours.check_ids([text], bare(reference))


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_forms(ours, form):
    reference = ours.install("opt")
    reference.normalizer = getattr(normalizers, form)()
    ours.write("tokenizer.json", reference.to_str())
    rng = random.Random(2)
    parts = vocabularies.ODDITIES + list(
        "aeoAéạ한하カｶ\u0300\u0308\u0327\u0345\u093c\u3099\u1161\u11a8"
    )
    texts = ["".join(rng.choices(parts, k=12)) for _ in range(500)]
    ours.check_ids(texts, bare(reference))


def test_any_spelling_of_the_file(ours):
    """Merges as strings, keys sorted so that they precede the vocabulary, escapes, BOM and CRLF."""
    reference = ours.install("llama3")
    saved = json.loads(reference.to_str())
    saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]
    text = json.dumps(saved, sort_keys=True, indent=1)
    ours.write("tokenizer.json", "\ufeff" + text.replace("\n", "\r\n"))
    ours.check_ids(texts_for(reference, 100), bare(reference))


# ---- Offsets and plain ranges


@pytest.mark.parametrize("name", ["smollm2", "llama3", "llama2", "mistral", "gemma3", "phi3"])
def test_offsets(ours, name):
    reference = ours.install(name)
    texts = texts_for(reference, 100)
    for text, reply in zip(texts, ours.ask([{"text": text} for text in texts]), strict=True):
        assert reply["offsets"] == sorted(reply["offsets"])
        # The reference counts characters, and gives a part of one the whole one's place.
        character_at = [i for i, character in enumerate(text) for _ in character.encode()]
        reference.post_processor = None
        expected = [begin for begin, _ in reference.encode(text).offsets]
        assert [character_at[offset] for offset in reply["offsets"]] == expected, ascii(text)


@pytest.mark.parametrize("name", ["smollm2", "qwen", "phi3", "flagged_bytes", "flagged_markers"])
def test_a_wholly_plain_text_has_no_special_token(ours, name):
    reference = ours.install(name)
    reference.encode_special_tokens = True
    texts = texts_for(reference, 100)
    replies = ours.ask([{"text": text, "plain": [0, len(text.encode())]} for text in texts])
    assert [reply["ids"] for reply in replies] == list(map(bare(reference), texts))


def test_only_tokens_that_touch_a_plain_range_are_plain(ours):
    reference = ours.install("flagged_bytes")
    for token in ["<s>", "<n>"]:  # found before and after normalizing, which shortens the text
        text = "ＡＢ" + token + "x" + token + "y" + token
        ranges = [[], [0, 6, 9, 10, 13, 14], [7, 7], [8, 9], [9, 11], [0, 7, 16, 17]]
        replies = ours.ask([{"text": text, "plain": plain} for plain in ranges])
        found = [
            [
                at
                for id_, at in zip(*reply.values(), strict=True)
                if id_ == reference.token_to_id(token)
            ]
            for reply in replies
        ]
        assert found == [[6, 10, 14]] * 3 + [[10, 14], [6, 14], [10]]


# ---- Decoding as a stream


@pytest.mark.parametrize("name", ["gpt2", "qwen"])
def test_random_ids_decode_with_the_same_replacement_characters(ours, name):
    reference = ours.install(name)
    rng = random.Random(3)
    size = reference.get_vocab_size()
    rows = [[rng.randrange(rng.choice([256, size + 9])) for _ in range(20)] for _ in range(500)]
    assert ours.decode(rows) == reference.decode_batch(rows, False)
    assert ours.decode([[-1, size, 2**31 - 1]]) == [""]


@pytest.mark.parametrize("name", ["gpt2", "llama2", "without_fallback"])
def test_a_primed_decoder_continues_the_prompt(ours, name):
    reference = ours.install(name)
    ids = reference.encode("the memory 𠮷 of  a budget").ids
    cuts = [
        {"prompt": ids[:cut], "ids": ids[cut:], "skip_special": True} for cut in range(len(ids))
    ]
    for cut, reply in zip(cuts, ours.ask(cuts), strict=True):
        before = reference.decode(cut["prompt"]).rstrip("\ufffd")
        assert before + "".join(reply["parts"]) == reference.decode(ids)


def test_a_character_comes_out_with_its_last_byte(ours):
    ids = bare(ours.install("gemma3"))("𠮷")
    assert ours.ask([{"ids": ids}])[0]["parts"] == ["", "", "", "𠮷", ""]


# ---- tokenizer.model

SENTENCEPIECE = {
    "llama": {},
    "gemma": {"add_dummy_prefix": False, "user_defined_symbols": ("\n", "\n\n", "▁▁", "</div>")},
    "symbols": {"user_defined_symbols": ("<sep>", "oken"), "split_by_whitespace": False},
    "plain": {"byte_fallback": False, "remove_extra_whitespaces": True},
}


def install_sentencepiece(ours, **changes):
    model = vocabularies.sentencepiece_model(**changes)
    ours.write("tokenizer.model", model)
    return sentencepiece.SentencePieceProcessor(model_proto=model)


@pytest.mark.parametrize("name", SENTENCEPIECE)
def test_sentencepiece(ours, name):
    reference = install_sentencepiece(ours, **SENTENCEPIECE[name])
    texts = vocabularies.texts(400, ["<sep>"])
    ours.check_ids(texts, reference.encode)
    assert (ours.facts["before"], ours.facts["eos"]) == ([reference.bos_id()], reference.eos_id())
    if name != "plain":  # transformers prints <unk>, where sentencepiece has a sign of its own
        rows = reference.encode(texts)
        assert ours.decode(rows) == reference.decode(rows)


def test_sentencepiece_with_equal_scores(ours):
    """Llama's runs of spaces all have one score, so that the leftmost pair merges first."""
    model = vocabularies.sentencepiece_model()
    model, count = re.subn(rb"(?s)(\n.(?:\xe2\x96\x81){2,}\x15)....", rb"\1(kn" + b"\xce", model)
    assert count > 2
    ours.write("tokenizer.model", model)
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    ours.check_ids([" " * count + "the" for count in range(70)], reference.encode)


def test_broken_byte_tokens_decode_as_in_sentencepiece(ours):
    reference = install_sentencepiece(ours)
    rng = random.Random(4)
    rows = [[300, *(rng.randrange(3, 330) for _ in range(20))] for _ in range(300)]
    assert ours.decode(rows) == reference.decode(rows)


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_with_the_files_of_a_vicuna_folder(ours, legacy):
    reference = install_sentencepiece(ours)
    end = {"__type": "AddedToken", "content": "</s>", "normalized": True}
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "", "eos_token": end}
    ours.write("tokenizer_config.json", settings | {"legacy": legacy, "add_eos_token": True})
    ours.write("added_tokens.json", {"<a>": 901, "[PAD]": 900})
    ours.write("special_tokens_map.json", {"pad_token": "[PAD]"})
    first = reference.encode("the")
    second = reference.encode("of") if legacy else reference.encode("\0of")[2:]
    expected = [*first, 2, *second, 900, 901]
    ours.check_ids(["the</s>of[PAD]<a>"], lambda _: expected)
    assert (ours.facts["before"], ours.facts["after"]) == ([1], [2])
    assert ours.decode([[1, 900, 901]], skip_special=True) == ["<a>"]


# ---- The folder's other files, as AutoTokenizer reads them


def check_against_transformers(ours):
    reference = transformers.AutoTokenizer.from_pretrained(ours.folder)
    texts = vocabularies.texts(100, sorted(reference.get_added_vocab()))
    ours.check_ids(texts, lambda text: reference.encode(text, add_special_tokens=False))
    assert ours.facts["size"] == len(reference)
    assert ours.facts["named"] == reference.special_tokens_map
    for name in ("bos", "eos"):
        id_ = getattr(reference, name + "_token_id")
        assert ours.facts[name] == (-1 if id_ is None else id_)
    assert ours.facts["before"] + ours.facts["after"] == reference.encode("")
    rows = [reference.encode(text) for text in texts]
    assert ours.decode(rows, skip_special=True) == reference.decode(rows, skip_special_tokens=True)


def test_gpt2_takes_its_named_tokens_from_its_class(ours):
    ours.install("gpt2")
    check_against_transformers(ours)


LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
STRIPPING = {"content": "<|eot_id|>", "lstrip": True, "special": True, "normalized": False}
SETTINGS = [
    ("llama2", LLAMA | {"add_prefix_space": True, "legacy": True}),
    ("llama2", LLAMA | {"add_prefix_space": True, "legacy": False}),
    ("llama2", LLAMA | {"add_prefix_space": False, "unk_token": None}),
    ("mistral", LLAMA | {"add_bos_token": False, "pad_token": "[PAD]", "mask_token": "[M]"}),
    (
        "opt",
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
        | dict.fromkeys(["bos_token", "eos_token", "unk_token"], "</s>"),
    ),
    ("qwen", {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["<new>"]}),
    ("gemma3", GENERIC | {"extra_special_tokens": {"image_token": "<image>"}, "eos_token": "</s>"}),
    ("llama3", GENERIC | {"added_tokens_decoder": {"901": STRIPPING, "902": {"content": "<x>"}}}),
]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_settings(ours, name, settings):
    ours.install(name)
    ours.write("tokenizer_config.json", settings)
    check_against_transformers(ours)


@pytest.mark.parametrize(("name", "model_type"), [("opt", "opt"), ("qwen", "qwen2")])
def test_vocab_and_merges(ours, name, model_type):
    ours.install(name).model.save(str(ours.folder))
    (ours.folder / "tokenizer.json").unlink()
    ours.write("config.json", {"model_type": model_type})
    ours.write("tokenizer_config.json", {"add_bos_token": name == "opt", "bos_token": "<old>"})
    ours.write("added_tokens.json", {"<b>": 902, "<|endoftext|>": 900, "</s>": 901})
    ours.write("special_tokens_map.json", {"bos_token": "</s>", "pad_token": {"content": "<p>"}})
    check_against_transformers(ours)
    merges = (ours.folder / "merges.txt").read_text()
    expected = ours.ask([{"text": " ".join(vocabularies.WORDS)}])
    for ending in ["\r\n", "\r"]:
        ours.write("merges.txt", "\ufeff" + merges.replace("\n", ending) + ending)
        assert ours.ask([{"text": " ".join(vocabularies.WORDS)}]) == expected
    ours.write("merges.txt", "")
    assert "merges.txt is empty" in ours.refusal()


# ---- Refusals


def test_a_folder_without_a_tokenizer_is_no_error(ours):
    ours.write("tokenizer_config.json", {})
    ours.ask([])
    assert ours.facts is None


def split_on(expression):
    return {"type": "Split", "pattern": {"Regex": expression}, "behavior": "Isolated"}


@pytest.mark.parametrize(
    ("section", "value", "cause"),
    [
        ("normalizer", {"type": "Precompiled"}, 'normalizer "Precompiled" is not supported'),
        ("normalizer", {}, 'a normalizer lacks its "type"'),
        ("normalizer", {"type": "Replace", "content": ""}, 'lacks its "pattern"'),
        (
            "normalizer",
            {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 30},
            "24 components",
        ),
        ("pre_tokenizer", {"type": "Whitespace"}, 'pre-tokenizer "Whitespace" is not supported'),
        ("pre_tokenizer", split_on("[a-z&&[^x]]"), "unsupported syntax at: [a-z&&"),
        ("pre_tokenizer", split_on("(a"), "missing closing parenthesis"),
        ("post_processor", {"type": "BertProcessing"}, '"BertProcessing" is not supported'),
        ("decoder", {"type": "WordPiece"}, 'decoder "WordPiece" is not supported'),
        ("model", {"type": "Unigram", "vocab": [["a", 0.0]]}, "Unigram is not supported"),
        ("model", {"type": "WordPiece", "vocab": {"a": 0}}, "WordPiece is not supported"),
        ("model", {"vocab": {}, "merges": [], "dropout": 0.1}, "dropout is not supported"),
        ("model", {"vocab": {"a": 0}, "merges": ["a b"]}, 'line 1: a merge needs "b"'),
        ("model", {"vocab": {"a": 0}, "merges": [["a"]]}, "a merge is not two tokens"),
        ("model", {"vocab": {"a": 0, "b": 0}, "merges": []}, "two tokens have the id 0"),
        ("model", {"vocab": {"a": 2**40}, "merges": []}, "is not between 0 and"),
        ("model", {"vocab": {"a": "0"}, "merges": []}, "not a whole number"),
        ("model", {}, 'no model with a "vocab" and "merges"'),
        ("added_tokens", [{"id": 3}], 'has no "content"'),
    ],
)
def test_a_bad_section_is_named(ours, section, value, cause):
    ours.write("tokenizer.json", json.loads(vocabularies.saved("opt")) | {section: value})
    message = ours.refusal()
    assert "tokenizer.json" in message
    assert cause in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "unigram", "hard_vocab_limit": False}, "the Unigram algorithm"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalization rule"),
    ],
)
def test_other_sentencepiece_models_are_named(ours, changes, cause):
    install_sentencepiece(ours, **changes)
    assert cause in ours.refusal()


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_damaged_files(ours, name):
    is_json = name.endswith("json")
    whole = vocabularies.saved("phi3").encode() if is_json else vocabularies.sentencepiece_model()
    rng = random.Random(5)
    for _ in range(30):
        ours.write(name, whole[: rng.randrange(len(whole))])
        assert name in ours.refusal()
        at = rng.randrange(rng.choice([2500, len(whole)]))
        ours.write(name, whole[:at] + rng.randbytes(1) + whole[at + 1 :])
        done = ours.run([{"text": "the </s> 語 a"}, {"ids": list(range(900))}])
        assert (done.returncode, done.stderr.count(b"\n") > 0) in [(0, False), (1, True)]
        assert b"Sanitizer" not in done.stderr
    ours.write(name, "version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in ours.refusal()
    (ours.folder / name).unlink()
    (ours.folder / name).symlink_to("gone")
    assert f"{name} is a dangling link" in ours.refusal()


def test_stages_that_run_away_are_stopped(ours):
    saved = json.loads(vocabularies.saved("opt"))
    growing = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 1000}
    ours.write("tokenizer.json", saved | {"normalizer": growing})
    assert "too many times longer" in ours.refusal([{"text": "a" * 1000}])
    ours.write("tokenizer.json", saved | {"pre_tokenizer": split_on("(a|aa)+$")})
    assert "backtracks too much" in ours.refusal([{"text": "a" * 100 + "b"}])


# ---- Memory


def write_large_tokenizer(ours):
    """With the counts of Gemma 3's: 262,144 tokens, 6,400 of them added, and 515,000 merges."""
    spellings = (map("".join, itertools.product("▁etaoinsя", repeat=n)) for n in range(1, 7))
    tokens = list(itertools.islice(itertools.chain(*spellings), 262_144 - 6400))
    merges = [[token[:cut], token[cut:]] for token in tokens for cut in (1, 2, 3) if token[cut:]]
    flags = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word", "special"], False)
    added = {len(tokens) + i: {"content": f"<unused{i}>", **flags} for i in range(6400)}
    ids = {token: i for i, token in enumerate(tokens + [t["content"] for t in added.values()])}
    saved = json.loads(vocabularies.saved("gemma3")) | {"post_processor": None}
    saved["model"] |= {"vocab": ids, "merges": merges[:515_000]}
    saved["added_tokens"] = [{"id": id_, **token} for id_, token in added.items()]
    ours.write("tokenizer.json", json.dumps(saved, ensure_ascii=False))
    ours.write("tokenizer_config.json", {"added_tokens_decoder": added})


@pytest.mark.memory
@pytest.mark.parametrize(
    ("name", "limit_mib"),
    [("gpt2", 5), ("llama3", 2.5), ("qwen", 2.5), ("model", 2.5), ("large", 32)],
)
def test_loading_stays_within_its_stated_memory(ours, name, limit_mib):
    if name == "large":
        write_large_tokenizer(ours)
    elif name == "model":
        install_sentencepiece(ours)
    else:
        ours.install(name)
    ours.ask([])
    assert ours.facts["measured_held_bytes"] <= ours.facts["held_bytes"]
    assert ours.facts["measured_peak_bytes"] <= ours.facts["peak_bytes"] <= limit_mib * MIB


@pytest.mark.memory
@pytest.mark.parametrize(
    ("name", "unit"),
    [
        ("opt", "\x01"),
        ("llama2", " "),
        ("llama2", "\x01"),
        ("mistral", " "),
        ("qwen", "\u0301\u0323"),
    ],
)
def test_one_long_word_stays_within_the_stated_memory(ours, name, unit):
    ours.install(name)
    repeat = MIB // len(unit.encode())
    # By the last time, the allocator has raised its threshold, and copies an array to grow it.
    *_, reply = ours.ask([{"text": unit, "repeat": repeat}] * 3)
    assert reply["count"] > repeat / 20
    stated_bytes = ours.facts["held_bytes"] + WORKER_BYTES + BYTES_PER_INPUT_BYTE * MIB
    assert reply["measured_peak_bytes"] <= stated_bytes
