"""Seeded text in many scripts, and small tokenizers of each family, trained on it."""

import functools
import io
import json
import random

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE

WORDS = """the of and to in is that it was for tokenizer memory budget Overspill HTTP don't I'll
WE'VE she'S naïve café Straße señor İstanbul tiếng Việt память больше модель ελληνικά שלום مرحبا
بالعالم، हिन्दी भाषा। ภาษาไทย 日本語のテキスト 中文分词，很难。 한국어 조각 ქართული አማርኛ
def(x): return a[i]+=1; </div> {"key":[1,2]} https://example.org/a?b=c#d x_y->z // ... !!! |
0 7 42 2024 3.14159 1,000,000 ١٢٣ ４５ ½ Ⅷ ² 😀 👩‍👩‍👧 🇯🇵 ❤️ 👍🏽 €5 — “so” …""".split()  # noqa: SIM905
GAPS = [" "] * 14 + ["", "", "  ", "    ", " " * 17, "\n", "\n\n", "\r\n", "\t", " \n ", ". ", ", "]
# Never trained on: odd white space, marks out of order, compatibility forms, jamo, our own markers.
ODDITIES = [
    *"\0\x1c\x7f\x85\xa0\xad\u180e\u2003\u200b\u2028\u3000\ufeff\ufffd\U0010ffff",
    *"▁ĠĊſ\u212a\u212b\ufb01\ufdfa\u0958\u0f73\uff9e\u3131\u314f\u11a7\U0001d160𠮷",
    *["e\u0301", "a\u0323\u0307\u0316", "\u0301", "\u1112\u1161\u11ab", "\u0b47\u0b3e", "<0x41>"],
]
BLOCKS = [(0x20, 0x7F), (0xA0, 0x530), (0x900, 0x970), (0x3041, 0x3100), (0x4E00, 0x9FA0)]
BLOCKS += [(0xAC00, 0xD7A4), (0x1E00, 0x2070), (0x1F600, 0x1F650)]


def random_text(rng, extras=()):
    parts = []
    for _ in range(rng.choice([1, 2, 3, 10, 40])):
        kind = rng.random()
        if extras and kind < 0.2:
            parts.append(rng.choice(extras))
        elif extras and kind < 0.3:
            block = rng.choice(BLOCKS)
            parts += [chr(rng.randrange(*block)) for _ in range(rng.randint(1, 5))]
        else:
            parts.append(rng.choice(WORDS) * (rng.randint(2, 30) if kind > 0.97 else 1))
        parts.append(rng.choice(GAPS))
    return "".join([rng.choice(["", "", rng.choice(GAPS)]), *parts[: rng.choice([-1, None])]])


def texts(count, tokens=()):
    """Test inputs, which hold the given tokens whole and cut short."""
    rng = random.Random(1)
    extras = ODDITIES + [*tokens, *tokens, *(token[:-1] for token in tokens)] * 3
    return ["", " ", "  a", *tokens[:20], *(random_text(rng, extras) for _ in range(count))]


@functools.cache
def corpus():
    rng = random.Random(0)
    return [random_text(rng) for _ in range(400)]


def words_pattern(digits):
    return Regex(
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def starts_with(tokenizer, token):
    return processors.TemplateProcessing(
        single=f"{token} $A", special_tokens=[(token, tokenizer.token_to_id(token))]
    )


def byte_tokenizer():
    """A token for each byte, and no merges."""
    alphabet = sorted(pre.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_level(splits, specials, normalizer=None, prefix=False, **options):
    tokenizer = Tokenizer(BPE(**options))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.Sequence(
        [*splits, pre.ByteLevel(add_prefix_space=prefix, use_regex=not splits)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus(), trainer)
    tokenizer.add_special_tokens(specials)
    return tokenizer


def llama3():
    split = pre.Split(words_pattern(r"\p{N}{1,3}"), "isolated")
    specials = ["<|begin_of_text|>", "<|eot_id|>"]
    saved = json.loads(byte_level([split], specials, ignore_merges=True).to_str())
    del saved["model"]["merges"][-150:]  # as in the real one, some tokens are only found whole
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(trim_offsets=False), starts_with(tokenizer, specials[0])]
    )
    return tokenizer


def qwen():
    split = pre.Split(words_pattern(r"\p{N}"), "isolated")
    tokenizer = byte_level([split], ["<|endoftext|>", "<|im_start|>"], normalizers.NFC())
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["<think>", "</think>"]])
    return tokenizer


def bloom():
    split = pre.Split(Regex(" ?[^(\\s|[.,!?…。，、।۔،])]+"), "isolated")
    return byte_level([split], ["<unk>", "<s>", "</s>", "<pad>"])


def opt():
    tokenizer = byte_level([], [AddedToken(text, normalized=True) for text in ["<pad>", "</s>"]])
    tokenizer.post_processor = starts_with(tokenizer, "</s>")
    return tokenizer


@functools.cache
def sentencepiece_model(**changes):
    """The bytes of a tokenizer.model; by default with the trainer settings of Llama's."""
    options = {
        "model_type": "bpe",
        "vocab_size": 900,
        "byte_fallback": True,
        "split_digits": True,
        "allow_whitespace_only_pieces": True,
        "remove_extra_whitespaces": False,
        "normalization_rule_name": "identity",
        "minloglevel": 2,
        "num_threads": 1,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()), model_writer=model, **options | changes
    )
    return model.getvalue()


def converted(strip=True, fallback=True, **changes):
    """A SentencePiece model as tokenizer.json holds it: every way to make a piece is a merge."""
    model = sentencepiece_model(byte_fallback=fallback, **changes)
    source = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = {source.id_to_piece(i): i for i in range(len(source))}
    pairs = [(piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece))]
    merges = [pair for pair in pairs if pair[0] in ids and pair[1] in ids]
    tokenizer = Tokenizer(
        BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=fallback)
    )
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.post_processor = starts_with(tokenizer, "<s>")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strip)
    return tokenizer


def llama2():
    tokenizer = converted()
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    return tokenizer


def phi3():
    tokenizer = llama2()
    turns = ["</s>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens([AddedToken(t, rstrip=True, normalized=False) for t in turns])
    return tokenizer


def mistral():
    tokenizer = converted()
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(["[INST]", "[/INST]"])
    return tokenizer


def gemma3():
    tokenizer = converted(strip=False, split_by_whitespace=False)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    whole = ["\n", "\n\n", "\n\n\n", "▁▁", "</div>"]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in whole])
    tokenizer.add_special_tokens(["<start_of_turn>", "<end_of_turn>"])
    return tokenizer


# No family has the next three, but fine-tunes of them do have such tokens and stages.


def with_every_flag(tokenizer):
    tokenizer.add_tokens(
        [
            AddedToken("<mask>", lstrip=True, normalized=False),
            AddedToken("<both>", lstrip=True, rstrip=True, normalized=False),
            AddedToken("oken", single_word=True, normalized=False),
            AddedToken("cafe\u0301", normalized=True),
            AddedToken("two words", normalized=True),
            AddedToken("<n>", normalized=True, special=True),
        ]
    )
    return tokenizer


def flagged_bytes():
    return with_every_flag(byte_level([], ["<s>", "<s><s>"], normalizers.NFKC(), prefix=True))


def flagged_markers():
    return with_every_flag(llama2())


def without_fallback():
    tokenizer = converted(fallback=False)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKD(), normalizers.Replace(Regex(" {2,}"), " ")]
    )
    tokenizer.pre_tokenizer = pre.Sequence([pre.Metaspace(), pre.Digits()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


BUILDERS = [llama2, llama3, mistral, qwen, phi3, gemma3, opt, bloom]
BUILDERS += [flagged_bytes, flagged_markers, without_fallback]
NAMES = [builder.__name__ for builder in BUILDERS]


@functools.cache
def saved(name):
    """The text of a tokenizer.json."""
    return BUILDERS[NAMES.index(name)]().to_str()
