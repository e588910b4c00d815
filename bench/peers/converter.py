"""Real GGUF files, from llama.cpp's own converter and quantizer, and its perplexity on them."""

import ctypes
import subprocess
import sys
from pathlib import Path

import llama_cpp as llama
import numpy as np

from bench.peers.catalog import CONVERTER
from bench.peers.llama import ATTENTIONS, Session, load


def convert(folder: str, target: str) -> None:
    script = CONVERTER / "convert_hf_to_gguf.py"
    command = [sys.executable, str(script), folder, "--outfile", target, "--outtype", "bf16"]
    subprocess.run(command, check=True, stdout=sys.stderr)


def quantize(source: str | Path, target: str | Path, kind: str) -> None:
    """As `llama-quantize SOURCE TARGET KIND` does."""
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    llama.llama_backend_init()
    if status := llama.llama_model_quantize(bytes(Path(source)), bytes(Path(target)), settings):
        raise RuntimeError(f"llama_model_quantize returned {status}")


def score(path: str, texts: list[str]) -> tuple[float, list[list[int]]]:
    """The perplexity over all the texts, and their tokens."""
    model, losses, rows = load(path), [], []
    for text in map(str.encode, texts):
        room = (ctypes.c_int32 * (len(text) + 2))()
        vocabulary = llama.llama_model_get_vocab(model)
        count = llama.llama_tokenize(vocabulary, text, len(text), room, len(room), True, False)
        rows.append(room[:count])
        session = Session(model, 1, count, ATTENTIONS[0])
        logits = session.all_logits(np.array(rows[-1]))[:-1]
        shifted = logits - logits.max(1, keepdims=True)
        losses += list(np.log(np.exp(shifted).sum(1)) - shifted[range(count - 1), rows[-1][1:]])
        llama.llama_free(session.context)
    return float(np.exp(np.mean(losses, dtype=np.float64))), rows
