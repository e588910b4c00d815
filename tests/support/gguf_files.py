"""GGUF files from the gguf package's writer, and byte by byte where it would refuse."""

import json
import struct

import gguf

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def write(path, keys=(), tensors=(), alignment=None, **options):
    """A tensor is an array, or its bytes and their type. Returns the paths of the parts."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "unheard-of", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in dict(keys).items():
        if type(value) is int and value >= 0:  # llama.cpp takes no signed count or id
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in dict(tensors).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def text_keys(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def pair_keys(reference, **keys):
    """The metadata of a BPE tokenizer of the `tokenizers` library."""
    added = reference.get_added_tokens_decoder()
    ids = range(reference.get_vocab_size())
    types = [(CONTROL if added[i].special else USER_DEFINED) if i in added else NORMAL for i in ids]
    merges = [" ".join(pair) for pair in json.loads(reference.to_str())["model"]["merges"]]
    tokens = [reference.id_to_token(i) for i in ids]
    return text_keys(
        **{"model": "gpt2", "tokens": tokens, "token_type": types, "merges": merges} | keys
    )


def letters(*more, **keys):
    """A tiny vocabulary, in which "ab" is 2, and `more` are ordinary tokens from 4 on."""
    tokens = ["a", "b", "ab", "<stop>", *more]
    types = [NORMAL, NORMAL, NORMAL, CONTROL] + [NORMAL] * len(more)
    usual = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b"], "eos_token_id": 3}
    return text_keys(**usual | {"tokens": tokens, "token_type": types} | keys)


# ---- By hand

U8, U32, F32, TEXT, LIST = 0, 4, 6, 8, 9


def word(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def pair(key, kind, value):
    return word(key) + struct.pack("<I", kind) + value


def listed(key, kind, count, items=b""):
    return pair(key, LIST, struct.pack("<IQ", kind, count) + items)


def tensor(name, sizes, kind=0, offset=0):
    return word(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def raw(pairs=(), tensors=(), version=3, counts=None, data_bytes=256):
    counts = counts or (len(tensors), len(pairs))
    header = b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*pairs, *tensors])
    return header + bytes(-len(header) % 32 + data_bytes)
