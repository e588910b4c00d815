"""Sound inputs for each target of fuzz/targets.c, and the folder that the targets run in."""

import gzip
import io
import json
import math
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import gguf
import gguf_files
import numpy as np
import sentencepiece

ROOT = Path(__file__).resolve().parents[2]
ODD_NUMBERS = [b"0", b"-1", b"2147483647", b"9223372036854775807", b"1e300", b"null"]


def bundle(*files):
    """One input. A file is bytes, text, or a value to write as JSON."""
    texts = [file if isinstance(file, bytes | str) else json.dumps(file) for file in files]
    return b"\n=====\n".join(text.encode() if isinstance(text, str) else text for text in texts)


def damaged(seed, rng):
    if rng.random() < 0.4 and (numbers := list(re.finditer(rb"\d+", seed))):
        begin, end = rng.choice(numbers).span()
        return seed[:begin] + rng.choice(ODD_NUMBERS) + seed[end:]
    at, source, length = rng.randrange(len(seed)), rng.randrange(len(seed)), rng.choice([1, 1, 9])
    other = rng.choice([rng.randbytes(length), seed[source : source + length], b""])
    return seed[:at] + other + seed[at + length :]


# ---- Weights


def safetensors(shapes, dtype="F32", spare_bytes=0):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * int(dtype[-2:]) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode() + b" " * spare_bytes
    return struct.pack("<Q", len(text)) + text + bytes(i % 61 for i in range(end))


def unpadded(file):
    end = 8 + int.from_bytes(file[:8], "little")
    header = file[8:end].rstrip() + b" " * 40
    return struct.pack("<Q", len(header)) + header + file[end:]


def safetensors_seeds():
    one = safetensors({"model.a.weight": [2, 3], "a.weight": [2], "s": []}, spare_bytes=40)
    other = safetensors({"module.b": [1, 0, 2], "c": [2, 2]}, "BF16", spare_bytes=40)
    index = {"metadata": {"total": 1}, "weight_map": {"s": "a.safetensors", "c": "b.safetensors"}}
    return [one, other, bundle("", index, one, other)]


def pickle_seeds():
    import torch  # slow to import, and only these seeds need it

    state = torch.nn.Linear(2, 3, dtype=torch.bfloat16).state_dict()
    base = torch.zeros(3, 2)
    views = {"a": base[1:], "t": base.t(), "p": torch.nn.Parameter(base), "n": 2**40, "f": [0.5]}

    def saved(value, **options):
        torch.save(value, file := io.BytesIO(), **options)
        return file.getvalue()

    return [
        saved(value, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
        for value, protocol in [(state, 2), (views, 4)]
        for zipped in [False, True]
    ] + [saved({"u": torch.zeros(2, dtype=torch.uint16)})]


# ---- Tokenizers

TEXT = "<s> ab  abc<m> cafe\u0301 12\n\u1112\u1161\u11ab \ufb01 it's 😀</s>"


def added(content, **flags):
    return {"content": content, "special": False, "normalized": False} | flags


ADDED = [
    added("<s>", special=True),
    added("</s>", special=True, rstrip=True),
    added("<m>", lstrip=True),
    added("cafe\u0301", normalized=True, single_word=True),
]
SETTINGS = {"bos_token": "<s>", "eos_token": added("</s>"), "image_token": "<m>"}
LLAMA_SETTINGS = SETTINGS | {
    "tokenizer_class": "LlamaTokenizer",
    "add_prefix_space": True,
    "legacy": False,
    "add_eos_token": True,
    "added_tokens_decoder": {"1": ADDED[0], "40": ADDED[3]},
    "additional_special_tokens": ["<x>"],
}


def step(kind, **settings):
    return {"type": kind, **settings}


def tokenizer_json(tokens, merges, stages, **model):
    vocabulary = {token: i for i, token in enumerate(tokens)}
    listed = [token | {"id": len(tokens) + i} for i, token in enumerate(ADDED)]
    model = step("BPE", vocab=vocabulary, merges=merges, **model)
    return {"added_tokens": listed, **stages, "model": model}


def tokenizer_seeds():
    split = step("Split", pattern={"Regex": r"'s| ?\p{L}+|\s+(?!\S)"}, behavior="Isolated")
    single = [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]
    byte_level = {
        "normalizer": step("NFC"),
        "pre_tokenizer": step(
            "Sequence", pretokenizers=[split, step("ByteLevel", use_regex=False)]
        ),
        "post_processor": step(
            "TemplateProcessing", single=single, special_tokens={"<s>": {"ids": [7]}}
        ),
        "decoder": step("ByteLevel"),
    }
    spaces = step("Replace", pattern={"String": " "}, content="▁")
    decoders = [
        step("Replace", pattern={"String": "▁"}, content=" "),
        step("ByteFallback"),
        step("Fuse"),
        step("Strip", content=" ", start=1, stop=0),
    ]
    marked = {
        "normalizer": step("Sequence", normalizers=[step("Prepend", prepend="▁"), spaces]),
        "decoder": step("Sequence", decoders=decoders),
    }
    metaspace = step("Metaspace", replacement="▁", prepend_scheme="first", split=True)
    removed = step("Split", pattern={"String": "b"}, behavior="Removed", invert=False)
    squeezed = step("Replace", pattern={"Regex": " {2,}"}, content=" ")
    other = {
        "normalizer": step("Sequence", normalizers=[step("NFKD"), squeezed]),
        "pre_tokenizer": step("Sequence", pretokenizers=[metaspace, step("Digits"), removed]),
        "decoder": metaspace,
    }
    bytes_, pairs = ["a", "b", "c", "Ġ", "ab", "Ġab", "abc"], ["a b", "Ġ ab", "ab c"]
    marks = ["<unk>", "a", "b", "▁", "ab", "▁ab", "<0x0A>", "<0xCC>", "<0x81>"]
    lists = [["a", "b"], ["▁", "ab"]]
    unknown = {"unk_token": "<unk>", "fuse_unk": True}
    vocabulary = {token: i for i, token in enumerate(bytes_)}
    merges = "#version: 0.2\n" + "\n".join(pairs)
    return [
        bundle(TEXT, tokenizer_json(bytes_, pairs, byte_level, ignore_merges=True), SETTINGS),
        bundle(TEXT, tokenizer_json(marks, lists, marked, byte_fallback=True, **unknown)),
        bundle(TEXT, tokenizer_json(marks, lists, marked, **unknown), LLAMA_SETTINGS),
        bundle(TEXT, tokenizer_json(marks, lists, other, **unknown)),
        bundle(TEXT, "", {"add_prefix_space": True}, vocabulary, merges, SETTINGS, {"<m>": 9}),
    ]


def sentencepiece_seeds():
    def trained(**options):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["ab abc it's 12"] * 9),
            model_writer=(model := io.BytesIO()),
            model_type="bpe",
            normalization_rule_name="identity",
            minloglevel=2,
            **options,
        )
        return model.getvalue()

    return [
        bundle(TEXT, trained(vocab_size=20, user_defined_symbols=["<m>"]), LLAMA_SETTINGS),
        bundle(TEXT, trained(vocab_size=272, byte_fallback=True, remove_extra_whitespaces=False)),
    ]


# ---- Rows and templates

CALL = {"function": {"name": "f", "arguments": {"x": [1, 0.5, None]}}}
MESSAGES = [
    {"role": "system", "content": "Be\n brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi é</s>"}]},
    {"role": "assistant", "content": " Yes ", "tool_calls": [CALL]},
]
CHAT = {"messages": MESSAGES, "tools": [CALL]}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_calls }}</s>"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
SNIPPETS = [
    "{% set n = namespace(a=[1, 2.5], b={'k': (3, none)}) %}{% set n.a = n.a + [4] %}{{ n.a }}",
    "{% macro f(x, y=2) %}{{ f(x - 1) if x > 0 else y ** 3 // 2 % 5 * -1 / 4 }}{% endmacro %}"
    "{{ f(*[2], **{'y': 3}) }}",
    "{%- for a, b in tools[0].function | dictsort if a is string -%}{{ loop.cycle(a, b) }}"
    "{{ loop.revindex }}{% if loop.last %}{% break %}{% endif %}{% else %}{# none #}{% endfor %}",
    "{{ tools | tojson(indent=2, sort_keys=true) | indent(3, true) | replace('a', 'bb', 2) }}",
    "{{ messages | selectattr('role', 'in', ['user']) | map(attribute='role') | join(',') }}",
    "{{ range(9, 1, -2) | reject('divisibleby', 3) | sort(reverse=true) | unique | sum | abs }}",
    "{% set s = messages[0].content %}{{ s.rsplit(' ', 1)[::-1] }}{{ s[1:-1:2] * 2 ~ s.title() }}"
    "{{ s.strip('B.').partition('e') }}{{ s.rfind('e', 1, 8) }}{{ s.splitlines() | max }}",
    "{{ '%s %d' | format('\\u00e9\\x41', '7' | int(0)) }}{{ '{} {a}'.format('1e3' | float, a=2) }}",
    "{% filter upper %}{% set x %}{{ strftime_now('%d%b') | e }}{% endset %}{{ x }}{% endfilter %}",
    "{{ dict(a=1).get('b', 2) is not odd and 'a' not in 'b' or raise_exception('no') }}",
]


def template_seeds():
    tagged = TEMPLATE.replace(
        "{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"
    )
    indexed = TEMPLATE.replace(
        "m in messages %}", "i in range(messages|length) %}{% set m = messages[i] %}"
    )
    named = [{"name": name, "template": TEMPLATE} for name in ["default", "tool_use"]]
    return [
        *(bundle(snippet + TEMPLATE) for snippet in SNIPPETS),
        bundle(tagged, CHAT),
        bundle(indexed, CHAT),
        bundle("", CHAT, {"chat_template": named}, {"eos_token_id": [1, 2]}),
    ]


def rows_seeds():
    shared = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    rows = [
        {"text": "ab 😀"},
        {"prompt": "a", "completion": "b</s>"},
        {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]},
        {"instruction": "a", "input": "b", "output": "c"},
        {"input_ids": [1, 2], "labels": [-100, 2]},
        {"conversations": shared},
        CHAT,
    ]
    return [
        *(bundle(row) for row in rows),
        bundle(rows[:2]),
        bundle(json.dumps(rows[0], indent=1) * 2),
        bundle('\ufeffprompt, completion\r\n"a ""b""\n", c\r\n'),
        bundle('sep=;\n;input_ids;labels\n0;"[1, 2]";[1, 2];\n'),
        bundle("", "one\r\n\ntwo é\n"),
    ]


def archive_seeds():
    def zstd(data, *flags):
        return subprocess.check_output(["zstd", "-q", *flags], input=data)

    row, table = b'{"text": "ab ab ab ab ab"}\n', b"prompt,completion\na,b\n"
    return [
        gzip.compress(row * 9, mtime=0) + gzip.compress(row, 0, mtime=0) + bytes(4),
        zstd(row * 9) + b"\x50\x2a\x4d\x18\x01\0\0\0a" + zstd(row, "--no-check"),
        zstd(table, "--no-check", f"--stream-size={len(table)}"),
        bundle("", gzip.compress(b"one\r\n\ntwo\n", mtime=0)),
    ]


def schema_seeds():
    number = {"type": ["number", "integer"], "minimum": -1.5, "exclusiveMaximum": 20}
    text = {"type": "string", "minLength": 1, "maxLength": 3}
    node = {"type": "array", "prefixItems": [number], "items": {"$ref": "#/$defs/node"}}
    properties = {"a": {"anyOf": [text, {"enum": [1, 12, None]}]}, "b": {"$ref": "#/$defs/node"}}
    properties["c"] = {"type": "string", "format": "date-time"}
    schema = {"type": "object", "properties": properties, "required": ["a", "c"]}
    schema |= {"$defs": {"node": node | {"maxItems": 2}}, "additionalProperties": {"const": 1}}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    sampling = {"temperature": "0.5", "logit_bias": {"1": -2}, "bad_words_ids": [[1, 2]]}
    rows = [
        {"json_schema": schema},
        {"json_schema": number, "seed": 7},
        {"response_format": {"type": "json_object"}, "stop": ["a"], "max_tokens": 9} | sampling,
        {"tools": tools, "tool_choice": "required"},
    ]
    return [bundle({"prompt": "a"} | row) for row in rows]


def reply_seeds():
    marks = "<think> <function= <tool_call> <|tool_call> <function_calls> [TOOL_CALLS] <|channel|>"
    template = "{{ tools|tojson }}{{ messages[0].content }}{# " + marks + " #}"
    tool = {"name": "f", "parameters": {"properties": {"a": {"type": ["integer", "null"]}}}}
    row = {"messages": [{"role": "user", "content": "a"}], "tools": [tool]}
    reply = '<think>é</think>b<tool_call>{"name": "f", "arguments": {"a": "1"}}</tool_call>'
    reply += "<tool_call><function=f><parameter=a>2</parameter></function></tool_call>"
    reply += "<function_calls>f(a='x', b=[None])\ng()</function_calls>"
    reply += '<|tool_call>call:f{a:<|"|>3<|"|>}<tool_call|>[TOOL_CALLS]f[ARGS]{}'
    calls = {"open_pattern": r"@(?P<name>\w+)", "close": ["$", "$$"], "content": "kv-lines"}
    calls["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": calls, "thinking": {"open_pattern": "(?=.*!)", "close": "!"}}
    own = {"start_anchor": "a", "fields": fields | {"content": {"close_pattern": "$"}}}
    return [
        bundle(reply, {}, row, template),
        bundle(reply, {}, row | {"tools": [tool | {"strict": True}]}, template),
        bundle("b!c@f a: 1\nb: 2$d", {"response_template": own}, row, template),
    ]


# ---- Configurations

LLAMA = {
    "model_type": "llama",
    "vocab_size": 4,
    "hidden_size": 4,
    "intermediate_size": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}
GENERATION = {"do_sample": True, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "num_beams": 1}
GENERATION |= {"suppress_tokens": [2], "bad_words_ids": [[3, 4]], "stop_strings": ["ab"]}
GENERATION |= {"eos_token_id": [1], "max_new_tokens": 5, "min_new_tokens": 1}


def model_configs():
    def rope(kind, **values):
        scaling = {"rope_type": kind, "factor": 2.0, "original_max_position_embeddings": 16}
        return {"rope_theta": 500.0, "rope_scaling": scaling | values}

    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}
    gemma = {"head_dim": 2, "query_pre_attn_scalar": 3, "layer_types": ["sliding_attention"]}
    changes = [
        rope("llama3", low_freq_factor=1, high_freq_factor=4) | {"torch_dtype": "float16"},
        rope("yarn", beta_fast=32, beta_slow=1) | {"model_type": "qwen3", "head_dim": 4},
        rope("longrope", short_factor=[1], long_factor=[2])
        | {"model_type": "phi3", "pad_token_id": 0},
        rope("linear") | window | {"model_type": "qwen2", "rms_norm_eps": 1e-6},
        {"model_type": "mistral", "sliding_window": 5, "attention_dropout": 0.1},
        {"model_type": "gemma3", "text_config": LLAMA | gemma | {"model_type": "gemma3_text"}},
        {"model_type": "opt", "ffn_dim": 3, "word_embed_proj_dim": 2},
    ]
    small = {"vocab_size": 4, "n_head": 2, "n_layer": 2}
    return [LLAMA | change for change in changes] + [
        small | {"model_type": "gpt2", "n_embd": 4, "n_inner": 3, "n_positions": 64},
        small | {"model_type": "bloom", "hidden_size": 4},
    ]


def config_seeds():
    adapter = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "lora_dropout": 0.1, "bias": "none"}
    adapter |= {"target_modules": ".*(q|v)_proj", "exclude_modules": ["o_proj"], "use_dora": False}
    return [bundle(config, GENERATION, adapter) for config in model_configs()]


def deepspeed_seeds():
    warmup = {"warmup_num_steps": 4, "total_num_steps": 9, "last_batch_iteration": -1}
    offload = {"device": "nvme", "nvme_path": "spill", "pin_memory": True}
    scale = {"initial_scale_power": 4, "loss_scale_window": 2, "hysteresis": 2, "min_loss_scale": 1}
    whole = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": "auto",
        "fp16": {"enabled": True, "loss_scale": 0} | scale,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "betas": [0.9, 0.99], "eps": 1e-8}},
        "scheduler": {"type": "WarmupCosineLR", "params": warmup},
        "zero_optimization": {"stage": 3, "offload_param": offload, "sub_group_size": 1e9},
    }
    loose = """# by hand
    'bf16': {enabled: True,}, /* or not */ _comment: [1 , None]
    gradient_clipping: 2e0 // too
    "sch\\u0065duler": {type: WarmupDecayLR, params: {warmup_type: linear}}"""
    return [bundle(whole), bundle(loose)]


# ---- GGUF


def gguf_parts(keys, tensors=(), **options):
    with tempfile.TemporaryDirectory() as folder:
        parts = gguf_files.write(Path(folder, "m.gguf"), keys, tensors, **options)
        return [part.read_bytes() for part in parts]


def gguf_seeds():
    keys = {"a.count": 2, "a.scale": 0.5, "a.flags": [True, False], "a.names": ["x", "y"]}
    cube = np.zeros((2, 1, 32), np.int8)
    tensors = {"a": np.ones(3, np.float32), "b": np.ones((2, 2), np.float16), "c": cube}
    return [
        bundle(*gguf_parts(keys, tensors, alignment=8)),
        bundle(*gguf_parts(keys, tensors, split_max_tensors=2)),
    ]


def gguf_text_seeds():
    more = ["▁", "▁ab", "Ġ", "<0x0A>", "<|end|>", "</s>", "\n\n", "b<", "1"]
    shared = {"token_type": [1, 1, 1, 3, 1, 1, 1, 6, 1, 2, 5, 4, 1], "bos_token_id": 9}
    kinds = [
        {"pre": "llama-bpe", "add_eos_token": True},
        {"pre": "afmoe", "fim_pad_token_id": 4},
        {"model": "gemma4", "merges": ["a b", "▁ ab"]},
        {"model": "llama", "scores": [-0.5 * i for i in range(13)], "add_space_prefix": True},
    ]
    others = {"general.name": "phi3", "tokenizer.chat_template": "{{ bos_token }}"}
    files = [gguf_parts(gguf_files.letters(*more, **shared | kind) | others) for kind in kinds]
    return [bundle("ab ab<|end|> 1111é\n\nb<stop>", *parts) for parts in files]


def gguf_plan_seeds():
    """Only headers, as the hub's cache keeps them, so that no damage is spent on the weights."""
    import gguf_models  # PyTorch comes with it

    names = ["llama-yarn", "gpt2", "gpt_oss", "gemma4_text", "deepseek_v3", "qwen4_moe_text"]
    files = [gguf_models.pair(name)[1] for name in names]
    return [b"OSH1" + file.read_bytes()[4 : gguf.GGUFReader(file).data_offset] for file in files]


# ---- The folder


def request_seeds():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    shape = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": shape}}]
    asked = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    turns = [*asked, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "b"}]
    common = {"n": 2, "seed": 1, "temperature": 0.5, "stop": ["ab"], "logit_bias": {"1": 2}}
    common |= {"model": "served", "frequency_penalty": 1, "user": "u", "best_of": 2}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": shape}}
    return [
        bundle(common | {"messages": turns, "tools": tools, "parallel_tool_calls": False}),
        bundle(streamed | {"messages": asked, "logprobs": True, "top_logprobs": 2}),
        bundle(streamed | {"messages": asked, "response_format": schema}),
        bundle(
            "", common | {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 1, "max_tokens": 0}
        ),
        bundle("", streamed | {"prompt": ["ab", "é"], "echo": True, "logprobs": 0, "suffix": ""}),
    ]


def write_model(model, changes, vocabulary=4):
    """A tiny Llama with a tokenizer, a template and rows. A change of None leaves a file out."""
    model.mkdir()
    layer = {"input_layernorm": [4], "post_attention_layernorm": [4], "mlp.down_proj": [4, 2]}
    layer |= {f"self_attn.{name}_proj": [4 if name in "qo" else 2, 4] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [2, 4], "mlp.up_proj": [2, 4]}
    shapes = {"embed_tokens": [vocabulary, 4], "norm": [4]} | {
        f"layers.0.{k}": v for k, v in layer.items()
    }
    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["a", "b", "ab"]
    stages = {"decoder": step("Sequence", decoders=[step("ByteFallback"), step("Fuse")])}
    files = {
        "config.json": LLAMA,
        "model.safetensors": safetensors({f"model.{k}.weight": v for k, v in shapes.items()}),
        "tokenizer.json": tokenizer_json(tokens, ["a b"], stages, byte_fallback=True),
        "tokenizer_config.json": SETTINGS,
        "chat_template.jinja": TEMPLATE,
        "rows": CHAT,
        "ids": {"input_ids": [1, 2, 3]},
    }
    for name, contents in (files | changes).items():
        if contents is not None:
            (model / name).write_bytes(bundle(contents))
    return model


def prepare(folder, program):
    """Makes the folder ready for the targets, and returns each one's seeds."""
    write_model(folder / "model", {})
    roomy = LLAMA | {"vocab_size": 272, "max_position_embeddings": 512}
    write_model(folder / "served", {"config.json": roomy}, vocabulary=272)
    train = "train ./model --data model/ids --output-dir run --offload-dir spill --dtype f16"
    train += " --max-steps 2 --save-steps 1 --threads 1"
    subprocess.run([program, *train.split()], cwd=folder, check=True, capture_output=True)
    names = ["state.json", "master.safetensors", "optimizer.safetensors", "checksums.xxh128"]
    checkpoint = [(folder / "run/checkpoint-1" / name).read_bytes() for name in names]
    return {
        "safetensors": safetensors_seeds(),
        "pickle": pickle_seeds(),
        "gguf": gguf_seeds(),
        "gguf_text": gguf_text_seeds(),
        "sentencepiece": sentencepiece_seeds(),
        "tokenizer": tokenizer_seeds(),
        "template": template_seeds(),
        "rows": rows_seeds(),
        "archive": archive_seeds(),
        "schema": schema_seeds(),
        "reply": reply_seeds(),
        "config": config_seeds(),
        "plan": [bundle(config) for config in model_configs()],
        "gguf_plan": gguf_plan_seeds(),
        "deepspeed": deepspeed_seeds(),
        "request": request_seeds(),
        "checkpoint": [bundle(*checkpoint), bundle(checkpoint[0], *map(unpadded, checkpoint[1:3]))],
    }


SOURCES = {
    "safetensors": ["formats/tensor.c", "formats/weights.c"],
    "pickle": ["formats/pickle.c", "formats/torch_file.c"],
    "gguf": ["formats/gguf/*.c"],
    "gguf_text": ["text/tokenizer/gguf*.c", "text/gguf_marks.c"],
    "sentencepiece": ["text/tokenizer/settings.c"],
    "tokenizer": ["text/tokenizer/*.c"],
    "template": ["text/jinja/*.c"],
    "rows": ["formats/rows.c", "text/*.c", "text/chat/*.c", "text/row/*.c"],
    "archive": ["io/decompressor.c", "io/text_file.c"],
    "schema": ["text/schema/*.c", "generate/setting_fields.c", "generate/rules.c"],
    "reply": ["text/reply/*.c"],
    "config": ["model/families/*.c", "model/rotary.c", "model/architecture.c", "formats/adapter.c"],
    "plan": ["model/families/*.c"],
    "gguf_plan": ["loading/gguf/*.c"],
    "deepspeed": ["formats/deepspeed/*.c", "formats/hjson.c"],
    "request": ["requests/openai_requests.c", "generate/rules.c", "text/chat/message.c"],
    "checkpoint": ["train/recipe.c", "formats/tensor.c"],
}


def dictionary(target):
    """The words that the target's parser spells out, in libFuzzer's format."""
    paths = [path for pattern in SOURCES[target] for path in (ROOT / "src").glob(pattern)]
    words = {word for path in paths for word in re.findall(r'"([\w.]+)"', path.read_text())}
    forms = ["{}", "|{}", ".{}(", "{}(1)"] if target == "template" else ["{}", r"\"{}\":1,"]
    words = [form.format(word) for word in sorted(words) for form in forms]
    words += ["9223372036854775807", "2147483648", "1e308", "99999", r"\\u0000", r"\x0a=====\x0a"]
    return "".join(f'"{word}"\n' for word in words)
