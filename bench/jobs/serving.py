"""The server."""

import contextlib
import itertools
import json
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from bench.peers.catalog import LLAMA_SERVER, LM_EVAL, PYTORCH
from bench.support import servers, texts, vocabulary
from bench.support.figure import Figure, rate, size
from bench.support.harness import Bench, Failed, Run
from bench.support.job import SMOLLM, download, job
from bench.support.machine import MIB, ample_memory
from bench.support.servers import CHAT, COMPLETIONS, Body, Server, overspill_server
from bench.support.shapes import Model

SEEDS = itertools.count()  # no prompt comes twice, so no server finds one in its cache


def new_ids(model: Model, length: int) -> list[int]:
    return random.Random(next(SEEDS)).choices(range(3, model.shape.vocab_size), k=length)


def exactly(tokens: int, prompt: object) -> Body:
    return {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}


@job(
    short={"shape": "135M", "memory_mib": 128, "tokens": 16},
    smoke={"shape": "toy", "memory_mib": 64, "tokens": 2},
    disk_gb=24,
)
def serve_streamed(
    bench: Bench, shape: str = "7B", memory_mib: int = 1024, length: int = 32, tokens: int = 16
) -> Iterator[Figure]:
    """Sixteen clients at once, each with a prompt of 32 tokens and 16 new ones, beside
    `generate --input` on their rows. Each side is timed from the start of its process."""
    model, memory, clients = bench.model(shape), memory_mib * MIB, 16
    lines = bench.rows(clients, length, model.shape.vocab_size).read_text().splitlines()
    bodies = [exactly(tokens, json.loads(line)["input_ids"]) for line in lines]

    def served() -> Run:
        began = time.perf_counter()
        with overspill_server(bench, model.path, memory, draft="none") as server:
            server.stream_all(bodies)
            return {"seconds": time.perf_counter() - began}

    def offline() -> float:
        return float(bench.generate(model, clients, length, tokens, memory=memory)["wall"])

    runs = bench.take_turns(
        {"served": served}, {"offline": offline}, repeats=1 if shape == "7B" else 0
    )
    seconds, total = runs["served"]["seconds"], clients * tokens
    against = f"`generate --input`: {rate(total, runs['offline'])}"
    what = f"{shape} in {size(memory)}, {clients} clients"
    yield Figure(what, rate(total, seconds), against, runs["offline"] / seconds, 0.9)


@job(
    short={"shape": "135M"},
    smoke={"shape": "toy", "tokens": 2},
    disk_gb=14,
    peers=[LLAMA_SERVER, PYTORCH],
)
def serve_in_memory(
    bench: Bench, shape: str = "1B", length: int = 128, tokens: int = 64
) -> Iterator[Figure]:
    """Streamed answers of 64 tokens to new prompts of 128, without draft tokens, from two servers
    that have loaded the same weights in bf16. The rate is over the whole of a request, and the wait
    is the clients' mean."""
    LLAMA_SERVER.require()
    model, path = vocabulary.add_tokenizer(bench, bench.model(shape)), bench.folder / "model.gguf"
    PYTORCH.run(bench, "bench.peers.gguf_files:write_random", path, model.shape, True)

    def crowd(server: Server, clients: int) -> Run:
        bodies = (exactly(tokens, new_ids(model, length)) for _ in range(clients))
        return server.stream_all([body | {"logit_bias": vocabulary.NO_BYTES} for body in bodies])

    with (
        overspill_server(bench, model.path, ample_memory() // 2, draft="none") as ours,
        servers.llama_server(bench, path, 8, 256 + length + tokens) as theirs,
    ):
        for server in (ours, theirs):
            server.ask(COMPLETIONS, exactly(1, new_ids(model, 2)))
        crowds = {"1 client": 1, "8 clients": 8}
        runs = bench.take_turns(
            {name: partial(crowd, ours, count) for name, count in crowds.items()},
            {f"llama.cpp, {name}": partial(crowd, theirs, count) for name, count in crowds.items()},
        )
    for name in crowds:
        run, peer, what = runs[name], runs[f"llama.cpp, {name}"], f"{shape} in memory, {name}"
        against = f"llama.cpp: {rate(peer['tokens'], peer['seconds'])}"
        speed = rate(run["tokens"], run["seconds"])
        yield Figure(what, speed, against, peer["seconds"] / run["seconds"], 1)
        first, against = f"{run['first']:.2f} s", f"llama.cpp: {peer['first']:.2f} s"
        yield Figure(f"{what}, to the first token", first, against, peer["first"] / run["first"], 1)


@job(
    short={"shape": "135M", "memory_mib": 384, "length": 2000},
    smoke={"shape": "toy", "memory_mib": 64, "length": 300},
    disk_gb=8,
)
def serve_second_turn(
    bench: Bench, shape: str = "1B", memory_mib: int = 2560, length: int = 4000
) -> Iterator[Figure]:
    """The wait for a turn's first token. The second adds the answer and 40 tokens, and comes after
    another client's prompt of 1,000. The budget leaves the KV cache partly on disk."""
    model = bench.model(shape)
    first = new_ids(model, length)
    with overspill_server(bench, model.path, memory_mib * MIB) as server:
        server.ask(COMPLETIONS, exactly(1, new_ids(model, 2)))
        before = server.ask(COMPLETIONS, exactly(1, first))["seconds"]
        reply = server.ask(COMPLETIONS, exactly(16, first) | {"logprobs": 0})["choices"][0]
        answer = [int(name.removeprefix("token_id:")) for name in reply["logprobs"]["tokens"]]
        server.ask(COMPLETIONS, exactly(1, new_ids(model, length // 4)))
        after = server.ask(COMPLETIONS, exactly(1, first + answer + new_ids(model, 40)))["seconds"]
    what = f"{shape} in {size(memory_mib * MIB)}, the second turn after {length:,} tokens"
    yield Figure(what, f"{after:.2f} s", f"the first: {before:.1f} s", after / before, at_most=0.1)


PERSON = {"name": "string", "born": "integer", "famous_for": "string", "is_alive": "boolean"}
PEOPLE = {
    "type": "array",
    "minItems": 30,
    "items": {
        "type": "object",
        "properties": {name: {"type": kind} for name, kind in PERSON.items()},
        "required": list(PERSON),
        "additionalProperties": False,
    },
}


@job(short={"tokens": 96}, smoke={"tokens": 4}, downloads=[SMOLLM])
def serve_schema(bench: Bench, tokens: int = 256) -> Iterator[Figure]:
    """A real model, small enough for the schema's cost to show, samples a list of people. There
    are no draft tokens, which would favour the JSON."""
    question = [{"role": "user", "content": "List forty famous scientists as JSON."}]
    free: Body = {"messages": question, "max_tokens": tokens, "min_tokens": tokens, "seed": 0}
    free |= {"temperature": 0.8}
    schema = {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}

    def token(body: Body) -> Run:
        answer = server.ask(CHAT, body)
        return {"seconds": answer["seconds"] / answer["usage"]["completion_tokens"]}

    with overspill_server(bench, download(SMOLLM), 1024 * MIB, draft="none") as server:
        bodies = {"schema": free | {"response_format": schema}, "free": free}
        runs = bench.take_turns({name: partial(token, body) for name, body in bodies.items()})
    seconds, plain = runs["schema"]["seconds"], runs["free"]["seconds"]
    against = f"free output: {rate(1, plain)}"
    yield Figure("SmolLM2-135M under a schema", rate(1, seconds), against, plain / seconds, 0.85)


# ---- A long mixed load


def mixed_request(seed: int) -> tuple[str, Body]:
    rng = random.Random(seed)
    text = texts.english()[seed % 7][: rng.choice([9, 40, 200, 600])] + str(seed)
    body: Body = {"max_tokens": rng.randint(1, 24), "seed": seed, "n": rng.choice([1, 1, 1, 3])}
    body |= rng.choice([{}, {"temperature": 1}, {"temperature": 0.7, "top_p": 0.9, "stop": "e"}])
    if seed % 2:
        return COMPLETIONS, body | {"prompt": text} | rng.choice(
            [{}, {"echo": True, "logprobs": 2}]
        )
    extras: list[Body] = [{}, {"logprobs": True}, {"response_format": {"type": "json_object"}}]
    return CHAT, body | {"messages": [{"role": "user", "content": text}]} | rng.choice(extras)


def misbehave(server: Server, path: str, body: Body, rng: random.Random) -> None:
    """Leaves before or amid its answer, or sends what has to be refused."""
    endless, text = body | {"max_tokens": 4000, "ignore_eos": True}, json.dumps(body).encode()
    sent = rng.choice(
        [endless, endless | {"stream": True}, text[: rng.randrange(len(text))], body | {"n": -1}]
    )
    with contextlib.closing(server.send(path, sent)) as connection:
        if sent is endless:
            return
        response = connection.getresponse()
        response.readline()
        if response.status != (200 if isinstance(sent, dict) and "stream" in sent else 400):
            raise Failed(f"{sent!r} got the status {response.status}")
        response.close()


@job(short={}, smoke={"requests": 60}, disk_gb=1)
def serve_mixed(bench: Bench, requests: int = 10000, memory_mib: int = 64) -> Iterator[Figure]:
    """Twenty-four clients of a toy model send 200 kinds of request, of which a third are dropped
    midway or malformed. Memory and descriptors are read after a fifth of them and at the end."""
    model = vocabulary.add_tokenizer(bench, bench.model("toy"))
    kinds = [mixed_request(seed) for seed in range(min(200, requests))]

    def differs(number: int) -> bool:
        rng = random.Random(number)
        kind = rng.randrange(len(kinds))
        if number % 3 == 0:
            misbehave(server, *kinds[kind], rng)
        return number % 3 > 0 and server.ask(*kinds[kind])["choices"] != alone[kind]

    def run(numbers: range) -> tuple[int, int, int]:
        with ThreadPoolExecutor(24) as clients:
            wrong = sum(clients.map(differs, numbers))
        time.sleep(0.5)  # for the last connections to close
        return wrong, server.bytes_of("VmRSS"), server.descriptors()

    with overspill_server(bench, model.path, memory_mib * MIB, threads=1) as server:
        alone: list[Any] = [server.ask(*kind)["choices"] for kind in kinds]
        early, late = run(range(requests // 5)), run(range(requests // 5, requests))
        peak = server.bytes_of("VmHWM") / MIB
    what, wrong = f"{requests:,} mixed requests", early[0] + late[0]
    grown, opened = (late[1] - early[1]) / MIB, late[2] - early[2]
    yield Figure(f"{what}, peak", f"{peak:.0f} MiB", "", peak, at_most=memory_mib, unit=" MiB")
    yield Figure(f"{what}, growth", f"{grown:.1f} MiB", "", grown, at_most=1, unit=" MiB")
    yield Figure(f"{what}, more descriptors", str(opened), "", opened, at_most=0, unit=" more")
    yield Figure(f"{what}, unlike their solo runs", str(wrong), "", wrong, at_most=0, unit=" wrong")


@job(short={}, smoke={"questions": 2}, downloads=[SMOLLM], peers=[LM_EVAL])
def serve_lm_eval(bench: Bench, questions: int = 12) -> Iterator[Figure]:
    """lm-eval's `local-completions` beside its transformers back end, in f32, on tasks made from
    Python's reference: choosing a sentence's end, perplexity, and writing on to a full stop."""
    folder = download(SMOLLM)
    with overspill_server(bench, folder, 2048 * MIB, dtype="f32") as server:
        url = f"http://127.0.0.1:{server.port}{COMPLETIONS}"
        ours = LM_EVAL.run(bench, "scores", folder, bench.folder, questions, url)["result"]
    theirs = LM_EVAL.run(bench, "scores", folder, bench.folder, questions, None)["result"]
    for name, score in ours.items():
        off = 100 * abs(score - theirs[name]) / (abs(theirs[name]) or 1)
        against = f"transformers: {theirs[name]:.6g}"
        yield Figure(f"lm-eval, {name}", f"{score:.6g}", against, off, at_most=0.01, unit="% off")
