"""Teaches a model a new token, with transformers' tokenizer: add_tokens.py MODEL OUTPUT_DIR"""

import sys
import tempfile

from transformers import AutoTokenizer

import overspill

model, output_dir = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model)
tokenizer.add_tokens(["<fog>"])

with tempfile.TemporaryDirectory() as folder:
    tokenizer.save_pretrained(folder)
    with overspill.initialize(model, tokenizer=folder, memory="256MiB") as engine:
        engine.resize_token_embeddings(max(len(tokenizer), engine.vocab_size))
        engine.train_batch([{"text": "<fog> The horn sounded every two minutes."}])
        engine.save_pretrained(output_dir)  # with the new tokenizer
