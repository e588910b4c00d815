"""An input past each limit of docs/limits.md, and inputs that are made to be slow.

test_limits.py checks the refusals and their memory; bench/jobs/refusals.py times them.
"""

import dataclasses
import json
import struct
from collections.abc import Callable

import gguf_files
import seeds
from seeds import LLAMA, step

KIB, MIB = 1 << 10, 1 << 20
CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}


@dataclasses.dataclass
class Case:
    message: str
    files: Callable[[], dict]  # replace those of a sound model; None removes one
    command: str = "generate model --input model/rows"
    budget_bytes: int = 48 * MIB

    def prepare(self, folder):
        """Writes the files, and returns the words of the command to run."""
        model = folder / "model"
        seeds.write_model(model, {"rows": {"prompt": "a"}} | self.files())
        words = [word.replace("model", str(model)) for word in self.command.split()]
        return [*words, f"--memory={self.budget_bytes}", "--threads=1"]


def nested(depth):
    return "[" * depth + "]" * depth


def config(message, **changes):
    return Case(message, lambda: {"config.json": LLAMA | changes})


def empty_objects(file):
    return lambda: {file: '{"a": [' + "{}," * 300_000 + "{}]}"}


JSON = {
    "config size": Case("longer than 1 MiB", lambda: {"config.json": {"a": "a" * 30 * MIB}}),
    "config depth": Case("nesting too deep", lambda: {"config.json": f'{{"a": {nested(64)}}}'}),
    "config parts": Case("so many parts", empty_objects("config.json")),
    "generation config parts": Case("so many parts", empty_objects("generation_config.json")),
    "stop tokens": Case(
        "more than 32 ids", lambda: {"generation_config.json": {"eos_token_id": [1] * 33}}
    ),
    "layers": config("num_hidden_layers", num_hidden_layers=1025),
    "heads": config("num_attention_heads", num_attention_heads=1025),
    "head size": config("head_dim", head_dim=514),
    "width": config("hidden_size", hidden_size=65_538),
    "inner width": config("intermediate_size", intermediate_size=524_289),
    "vocabulary": config("vocab_size", vocab_size=4_194_305),
    "context": config("max_position_embeddings", max_position_embeddings=16_777_217),
    "dropout": config("attention_dropout", attention_dropout=0.995),
}


def adapter(message, **settings):
    command = "generate model --input model/rows --adapter model"
    return Case(message, lambda: {"adapter_config.json": settings}, command)


def deepspeed(message, text):
    command = "generate model --input model/rows --deepspeed model/zero.json"
    return Case(message, lambda: {"zero.json": text}, command)


SETTINGS = {
    "adapter rank": adapter("4096", r=4097),
    "adapter expression": adapter("backtracks too much", target_modules="(.|..)*[0-9]"),
    "deepspeed size": deepspeed("longer than 64 KiB", "#" * (64 * KIB + 1)),
    "deepspeed depth": deepspeed("less deeply nested", f"a: {nested(64)}"),
    "deepspeed parts": deepspeed("must be an object", "fp16: [" + "{}" * 32_000 + "]"),
}


def header(entries):
    text = "{" + ",".join(entries) + "}"
    return {"model.safetensors": struct.pack("<Q", len(text)) + text.encode()}


def tensors(names):
    return header(f'"{name}":{{"dtype":"F32","shape":[0],"data_offsets":[0,0]}}' for name in names)


def index(pairs):
    return {"model.safetensors": None, "model.safetensors.index.json": {"weight_map": dict(pairs)}}


def pickled(opcodes):
    magic = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19."
    return {"model.safetensors": None, "pytorch_model.bin": magic + opcodes}


def zip_of_many():
    start = b"PK\3\4"
    end64 = b"PK\6\6" + bytes(28) + struct.pack("<3Q", 100_001, 0, 0)
    locator = b"PK\6\7" + struct.pack("<IQI", 0, len(start), 1)
    return pickled(b"") | {"pytorch_model.bin": start + end64 + locator + b"PK\5\6" + bytes(18)}


WEIGHTS = {
    "header size": Case(
        "not a safetensors file", lambda: {"model.safetensors": struct.pack("<Q", 100 * MIB + 1)}
    ),
    "header entry": Case("longer than 4 KiB", lambda: header([f'"a": "{"a" * 4095}"'])),
    "metadata depth": Case("nesting too deep", lambda: header([f'"__metadata__": {nested(65)}'])),
    "one name": Case("longer than 1 MiB", lambda: tensors(["a" * 8 * MIB])),
    "all names": Case("longer than 8 MiB", lambda: tensors(["a" * 99_999] * 84)),
    "tensors": Case("more than 100000 tensors", lambda: tensors(range(100_001))),
    "listed tensors": Case(
        "more than 100000 tensors", lambda: index((i, f"{i % 1024}") for i in range(100_001))
    ),
    "shards": Case("more than 1024 shards", lambda: index((i, f"{i}") for i in range(1025))),
    "pickle size": Case("too large a pickle", lambda: pickled(b"Nb" * MIB)),
    "pickle parts": Case("too large a pickle", lambda: pickled(b"()" + b"\x85" * MIB)),
    "zip members": Case("more than 100000 members", zip_of_many),
}


def tokenizer(message, sections=dict, text="a", **options):
    def files():
        whole = seeds.tokenizer_json(["a", "b", "ab"], ["a b"], {}) | sections()
        return {"tokenizer.json": whole, "rows": {"prompt": text}}

    return Case(message, files, **options)


def bpe(tokens, merges=()):
    return {"model": {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges}}


def splits(expression):
    split = step("Split", pattern={"Regex": expression}, behavior="Isolated")
    return lambda: {"pre_tokenizer": split}


def surrounded(count):
    single = [{"SpecialToken": {"id": "s"}}, {"Sequence": {}}]
    tokens = {"s": {"ids": [0] * count}}
    return {"post_processor": step("TemplateProcessing", single=single, special_tokens=tokens)}


def repeated_vocabulary():
    return {"tokenizer.json": '{"model": {"vocab": {"a": 999999}' + ', "vocab": {}' * 9999 + "}}"}


def merge_lines(count):
    vocabulary = {"a": 0, "b": 1, "ab": 2}
    return lambda: {"tokenizer.json": None, "vocab.json": vocabulary, "merges.txt": "a b\n" * count}


def long_pieces():
    piece = b"\x0a\x83\x20\x0a\x80\x20" + b"a" * 4096
    return {"tokenizer.json": None, "tokenizer.model": piece * 16_384}


TOKENIZERS = {
    "token id": tokenizer("not between 0 and", lambda: {"model": {"vocab": {"a": 2_097_152}}}),
    "one token": tokenizer("longer than 4096 bytes", lambda: bpe(["a" * 4097])),
    "all tokens": Case("longer than 64 MiB", long_pieces, budget_bytes=96 * MIB),
    "tokens past the budget": Case("raise --memory", long_pieces),
    "merges": Case("more than 4194304 merges", merge_lines(4_194_305), budget_bytes=256 * MIB),
    "merges past the budget": Case("raise --memory", merge_lines(4_000_000)),
    "added tokens": Case(
        "more than 131072 added", lambda: {"added_tokens.json": dict.fromkeys(range(131_073), 0)}
    ),
    "components": tokenizer(
        "24 components", lambda: {"normalizer": step("Sequence", normalizers=[step("NFC")] * 23)}
    ),
    "surrounding tokens": tokenizer("adds more than 64 tokens", lambda: surrounded(65)),
    "expression": tokenizer("longer than 4096 bytes", splits("a" * 4097)),
    "one setting": tokenizer("longer than 1 MiB", lambda: {"a": "a" * MIB}),
    "all settings": tokenizer("more than 16 MiB", lambda: {i: [{}] * 1000 for i in range(99)}),
    "repeated vocabulary": Case("given twice", repeated_vocabulary),
    "backtracking at each place": tokenizer(
        "backtracks too much", splits("(a|aa){1,16}[bc]"), text="a" * 100_000
    ),
    "added token that nearly fits": tokenizer(
        "backtracks too much",
        lambda: {"added_tokens": [{"content": "a" * 4095 + "b"}]},
        text="a" * 100_000,
    ),
}


def template(message, source, row=CHAT, **files):
    files |= {"chat_template.jinja": source, "rows": row}
    return Case(message, lambda: files, "eval model --data model/rows")


def forever(body, before=""):
    loops = "{% set r = range(9999) %}{% for i in r %}{% for j in r %}"
    return template("too much work", before + loops + body + "{% endfor %}{% endfor %}")


# Each rendering is within the limit, and there are three for each turn.
SLOW_AND_UNLOOPED = (
    "{% set r = range(1500) %}{% for i in r %}{% for j in r %}{{ '' }}{% endfor %}{% endfor %}"
    "{% for i in range(messages|length) %}{{ messages[i].content }}</s>{% endfor %}"
)
DEEP_LIST = "{% set n = namespace(a=[0] * 999) %}{% for i in range(99) %}{% set n.a = [n.a] %}"

TEMPLATES = {
    "template size": template("longer than 256 KiB", "a" * (256 * KIB + 1)),
    "template parts": template("more than 2 MiB", "{{ a }}" * 30_000),
    "template name": template("longer than 256 bytes", "{{ " + "a" * 257 + " }}"),
    "template depth": template("too deeply", "{% if 1 %}" * 257),
    "template range": template("more than 100000", "{{ range(100001) }}"),
    "template memory": template("raise --memory", "{{ 'aaaaaaaa' * 9999999 }}"),
    "template repeats": template(
        "more than 256 times", "{% for m in messages * 999 %}{{ m.content }}{% endfor %}"
    ),
    "template stop tokens": template(
        "more than 32 ids", "a", **{"generation_config.json": {"eos_token_id": [1] * 33}}
    ),
    "endless loop": forever(""),
    "endless lookups": forever("{% set x = loop.nextitem is callable and ''.isspace %}"),
    "endless methods": forever("{% set x = ''.isspace() %}"),
    "endless floats": forever("{% set x = (i + j / 7)|string %}"),
    "endless indents": forever("{% set x = n.a|tojson(indent='') %}", DEEP_LIST + "{% endfor %}"),
    "slow for every turn": template(
        "too much work", SLOW_AND_UNLOOPED, {"messages": CHAT["messages"] * 50}
    ),
}


def rows(message, text):
    return Case(message, lambda: {"rows": text()})


ROWS = {
    "row past the budget": rows("raise --memory", lambda: json.dumps({"prompt": "a" * 40 * MIB})),
    "row parts": rows("raise --memory", lambda: '{"a": [' + "{}," * MIB + "{}]}"),
    "row depth": rows("nesting too deep", lambda: f'{{"a": {nested(64)}}}'),
    "csv header": rows("at most 16 KiB", lambda: "prompt," + "a" * 16 * KIB),
}


def gguf(message, pairs):
    command = "tokenize model/m.gguf --input model/rows"
    return Case(
        message, lambda: {"m.gguf": gguf_files.raw(pairs()), "rows": {"text": "a"}}, command
    )


def gguf_tokens(count, text):
    kind = gguf_files.pair("tokenizer.ggml.model", gguf_files.TEXT, gguf_files.word("llama"))
    items = gguf_files.word(text) * count
    return [kind, gguf_files.listed("tokenizer.ggml.tokens", gguf_files.TEXT, count, items)]


GGUF = {
    "gguf list": gguf("at most 4194304", lambda: gguf_tokens((1 << 22) + 1, "")),
    "gguf tokens": gguf("more than 2097152 tokens", lambda: gguf_tokens((1 << 21) + 1, "")),
    "gguf token text": gguf("raise --memory", lambda: gguf_tokens(10_000, "a" * 4096)),
    "gguf metadata": gguf(
        "more than 8 MiB",
        lambda: [
            gguf_files.pair(key, gguf_files.TEXT, gguf_files.word("a" * MIB)) for key in "abcdefghi"
        ],
    ),
}

CASES = JSON | SETTINGS | WEIGHTS | GGUF | TOKENIZERS | TEMPLATES | ROWS
