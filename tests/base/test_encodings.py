"""The values of published quantized weights, bit for bit against their references."""

import subprocess

import gguf
import numpy as np
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

GGUF_TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def assert_decodes(build, kind, name, wanted, *stored):
    done = subprocess.run(
        [build / "tests/drive_decode", str(kind), *map(str, wanted.shape)],
        input=b"".join(part.tobytes() for part in stored),
        capture_output=True,
        check=True,
    )
    ours = np.frombuffer(done.stdout, np.float32).reshape(wanted.shape)
    numbers = ~np.isnan(wanted)
    assert done.stderr.decode() == name and numbers.mean() > 0.8
    assert np.array_equal(np.isnan(ours), ~numbers)
    assert np.array_equal(ours.view(np.uint32)[numbers], wanted.view(np.uint32)[numbers])


@pytest.mark.parametrize("name", GGUF_TYPES.split())
def test_any_bytes_decode_as_the_gguf_package_does(build, name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = random_bytes(400, 5 * gguf.GGML_QUANT_SIZES[kind][1])
    with np.errstate(all="ignore"):
        wanted = gguf.dequantize(blocks, kind)
    assert_decodes(build, kind.value, name, wanted, blocks)


def test_mxfp4_in_safetensors_decodes_as_transformers_does(build):
    blocks, scales = random_bytes(1, 400, 5, 16), random_bytes(1, 400, 5) % 255  # 255 is no number
    wanted = convert_moe_packed_tensors(
        torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32
    )
    assert_decodes(build, "mxfp4", "mxfp4", wanted[0].T.numpy(), blocks, scales)


def test_fp8_decodes_as_transformers_does(build):
    codes, scales = random_bytes(256, 384), random_bytes(2, 3).astype(np.float32) / 777
    wanted = Fp8Dequantize(None)._dequantize_one(
        torch.tensor(codes).view(torch.float8_e4m3fn), torch.tensor(scales)
    )
    assert_decodes(build, "fp8", "fp8", wanted.numpy(), codes, scales.repeat(128, axis=0))
