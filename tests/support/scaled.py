"""Folders in block FP8 and in MXFP4, as they are published, each with a twin of plain f32 values.

    quantized, plain = scaled.fp8(models.folder("qwen3_moe"))

transformers' own functions give the twin's values. Both are shared, as those of `models` are.
"""

import functools
import json
import re
import tempfile
from pathlib import Path

import models
import torch
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

FILE = "model.safetensors"
UNCONVERTED = r"embed|wte|wpe|lm_head|router|\.gate\.|_gate\.|conv1d|bias|in_proj_[ab]"
_scratch = tempfile.TemporaryDirectory(prefix="overspill-scaled-")


def _twins(source, config, split):
    """`split` makes of a tensor those that the file holds, and its value; or None to keep it."""
    place = Path(tempfile.mkdtemp(dir=_scratch.name))
    quantized = models.copy(source, place / "quantized", quantization_config=config)
    plain, values = models.copy(source, place / "plain"), {}

    def quantize(tensors):
        for name, tensor in list(tensors.items()):
            if parts := split(name, tensor):
                del tensors[name]
                tensors |= parts[0]
                values[name] = parts[1]
        return tensors

    models.edit_tensors(quantized / FILE, quantize)
    models.edit_tensors(plain / FILE, lambda tensors: tensors | values)
    assert values
    return quantized, plain


def to_fp8(weight, block=(128, 128), scale_type=torch.float32):
    """Its codes, its scales and its value. Neighbouring blocks get very different scales."""
    *stack, rows, columns = weight.shape
    grid = (*stack, -(-rows // block[0]), -(-columns // block[1]))
    spread = torch.rand(grid, generator=torch.Generator().manual_seed(rows + columns)) * 6
    scales = (weight.abs().max().float() / 200 * spread.exp2()).to(scale_type)
    wide = _dequantize_fp8_weight(torch.ones(weight.shape), scales, block, torch.float32)
    codes = (weight / wide).to(torch.float8_e4m3fn)
    return codes, scales, _dequantize_fp8_weight(codes, scales, block, torch.float32)


@functools.cache
def fp8(source, block=(128, 128), scale_type=torch.float32, unconverted=UNCONVERTED):
    def split(name, tensor):
        if tensor.dim() < 2 or not tensor.is_floating_point() or re.search(unconverted, name):
            return None
        codes, scales, value = to_fp8(tensor, block, scale_type)
        return {name: codes, f"{name}_scale_inv": scales}, value

    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    return _twins(source, config | {"activation_scheme": "dynamic"}, split)


@functools.cache
def mxfp4(dtype="f32", **changes):
    """A gpt-oss whose experts are random codes."""
    source = models.folder(
        "gpt_oss", dtype, **{"hidden_size": 96, "intermediate_size": 160} | changes
    )
    generator = torch.Generator().manual_seed(3)

    def split(name, tensor):
        if not name.endswith("_proj"):
            return None
        experts, inputs, outputs = tensor.shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(119, 123, shape, generator=generator, dtype=torch.uint8)
        value = convert_moe_packed_tensors(blocks, scales, dtype=tensor.dtype)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, value

    return _twins(source, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, split)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())
