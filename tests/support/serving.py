"""A running `overspill serve` on a free port of loopback, and small models for it.

with Server(overspill, folder, memory="64MiB") as server:
    server.client.completions.create(model=server.model, prompt="a")
    status, headers, body = server.send("GET", "/health")
"""

import http.client
import json
import signal
import socket
import tempfile
import urllib.parse
from pathlib import Path

import chats
import models
import openai
import torch
from vocabularies import byte_tokenizer

TURNS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ mood if mood }}{% endif %}"
    "{{ 'Effort: ' + reasoning_effort if reasoning_effort }}"
)
ENDLESS = {"prompt": "a", "ignore_eos": True, "temperature": 1, "stream": True}


class Server:
    def __init__(self, command, folder, *words, key="none", env=None, **flags):
        self.model = str(folder)
        self._said = tempfile.TemporaryFile("w+")  # noqa: SIM115
        flags = {"port": 0, "threads": 1} | flags
        self.process = command.start("serve", folder, *words, env=env, stderr=self._said, **flags)
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.said()
        self.port = urllib.parse.urlsplit(self.url).port
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # no proxy
        )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_details):
        self.client.close()
        with self.process, self._said:
            if self.process.poll() is None:
                self.process.send_signal(signal.SIGKILL if failure else signal.SIGTERM)
                assert self.process.wait() == 0 or failure, self.said()

    def said(self):
        self._said.seek(0)
        return self._said.read()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port))

    def begin(self, method, path, body=None, **headers):
        """The response, once its headers have come. Closing it closes the connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        data = json.dumps(body) if isinstance(body, dict) else body
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, data, named | {"Connection": "close"})
        return connection.getresponse()

    def send(self, method, path, body=None, **headers):
        with self.begin(method, path, body, **headers) as response:
            return response.status, response.headers, json.loads(response.read() or "null")

    def complete(self, **fields):
        return self.client.completions.create(**self._split(fields))

    def chat(self, messages, **fields):
        return self.client.chat.completions.create(**self._split({"messages": messages} | fields))

    def _split(self, fields):
        """The client knows only OpenAI's own fields, so the others go as extra ones."""
        own = {
            name: fields.pop(name) for name in ("prompt", "messages", "stream") if name in fields
        }
        return own | {"model": fields.pop("model", self.model), "extra_body": fields}

    def peak_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])


def talker(target, family="llama", **changes):
    """A random model with a token for each byte, and a plain chat template."""
    changes = {"max_position_embeddings": 1024} | changes
    models.copy(models.folder(family, vocab_size=264), target, **changes)
    chats.write_tokenizer(target, TURNS)
    return target


def reciter(target, template, script):
    """A model whose next token depends on the last alone. `script` has pairs of a token and the
    one that follows it. Each but the first for a token is a worse choice, by three in its logit."""
    words = byte_tokenizer()
    words.add_tokens([text for pair in script for text in pair if len(text) > 1 and text != "</s>"])
    tokenizer = chats.save_tokenizer(words, target, template, bos=False, stops=())
    width = 64
    model = models.build(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=width,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=1,
        tie_word_embeddings=False,
        max_position_embeddings=4096,
    )
    places = {}
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for before, after in script:
            (token,), (following,) = tokenizer.encode(before), tokenizer.encode(after)
            column, rank = places.get(token, (len(places), 0))
            places[token] = column, rank + 1
            model.model.embed_tokens.weight[token, column] = 1
            model.lm_head.weight[following, column] = (30 - 3 * rank) / width**0.5
    ends = (target / "generation_config.json").read_text()
    model.save_pretrained(target)
    (target / "generation_config.json").write_text(ends)
    return target
