"""Runs drivers/tokenizer.c."""

import itertools
import json
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import vocabularies
from tokenizers import Tokenizer

REAL = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


class Driver:
    """Has one folder or GGUF file, and asks the tokenizer in it."""

    def __init__(self, program, folder):
        self.line = [program, folder]
        self.folder = folder

    def write(self, name, content):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def install(self, name):
        """Puts a tokenizer in the folder, and returns the reference."""
        if name in REAL:
            files = ["config.json", "token*.json", "special*.json", "vocab.json", "merges.txt"]
            source = huggingface_hub.snapshot_download(REAL[name], allow_patterns=files)
            for file in itertools.chain(*map(Path(source).glob, files)):
                shutil.copyfile(file, self.folder / file.name)
        else:
            self.write("tokenizer.json", vocabularies.saved(name))
        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def run(self, requests):
        lines = "\n".join(map(json.dumps, requests)).encode()
        return subprocess.run(self.line, input=lines, capture_output=True, check=False)

    def ask(self, requests):
        done = self.run(requests)
        assert (done.returncode, done.stderr) == (0, b"")
        self.facts, *replies = map(json.loads, done.stdout.decode().split("\n")[:-1])
        assert len(replies) == len(requests)
        return replies

    def refusal(self, requests=()):
        done = self.run(requests)
        assert done.returncode == 1
        assert b"Sanitizer" not in done.stderr
        return done.stderr.decode(errors="replace")

    def check_ids(self, texts, encode):
        for text, reply in zip(texts, self.ask([{"text": text} for text in texts]), strict=True):
            assert reply["ids"] == encode(text), ascii(text)

    def decode(self, rows, **options):
        replies = self.ask([{"ids": ids, **options} for ids in rows])
        return ["".join(reply["parts"]) for reply in replies]
