"""A tokenizer for a model of random weights: bytes, and then made-up words."""

import itertools
import json
import string

import tokenizers

from bench.support.harness import Bench
from bench.support.shapes import Model

SPECIAL = ["<unk>", "<s>", "</s>"]
# A logit_bias: llama.cpp's server fails on an answer that is not UTF-8.
NO_BYTES = {str(len(SPECIAL) + byte): -100 for byte in range(256)}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"


def tokens_and_merges(count: int) -> tuple[list[str], list[tuple[str, str]]]:
    """Each word is a shorter one and a letter."""
    tokens = SPECIAL + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(2))
    words = map(
        "".join, itertools.islice(itertools.chain.from_iterable(spellings), count - len(tokens))
    )
    merges = [(word[:-1], word[-1]) for word in words]
    return tokens + [start + end for start, end in merges], merges


def add_tokenizer(bench: Bench, model: Model) -> Model:
    """The same weights in a folder of the job's own, since other jobs want none."""
    folder = bench.folder / "with-tokenizer"
    folder.mkdir()
    for path in model.path.iterdir():
        (folder / path.name).symlink_to(path)
    tokens, merges = tokens_and_merges(model.shape.vocab_size)
    ids = {token: index for index, token in enumerate(tokens)}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    words.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = tokenizers.decoders.ByteLevel()
    words.add_special_tokens(SPECIAL)
    words.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Model(folder, model.shape)
