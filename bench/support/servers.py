"""Servers of OpenAI's API on loopback, and clients that cost little beside them."""

import contextlib
import http.client
import json
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bench.peers.catalog import LLAMA_SERVER_PROGRAM
from bench.support.harness import Bench, Failed, Run
from bench.support.machine import THREADS, resident_bytes

Body = dict[str, Any]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class Server(NamedTuple):
    process: subprocess.Popen[str]
    port: int

    def send(self, path: str, body: Body | bytes) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("POST", path, data, {"Content-Type": "application/json"})
        return connection

    def ask(self, path: str, body: Body) -> Body:
        """The answer, with the `seconds` that it took."""
        began = time.perf_counter()
        with contextlib.closing(self.send(path, body)) as connection:
            answer: Body = json.load(connection.getresponse())
        if "error" in answer:
            raise Failed(answer["error"])
        return answer | {"seconds": time.perf_counter() - began}

    def stream(self, body: Body) -> Run:
        """The seconds to a text completion's `first` chunk, and its new `tokens`."""
        began, chunks = time.perf_counter(), []
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with contextlib.closing(self.send(COMPLETIONS, body)) as connection:
            for line in connection.getresponse():
                if line.startswith(b"data: {"):
                    chunks.append((time.perf_counter() - began, line))
        if not chunks or b'"usage"' not in chunks[-1][1]:
            raise Failed(f"a stream ended with {chunks[-1:]}")
        usage = json.loads(chunks[-1][1].removeprefix(b"data: "))["usage"]
        return {"first": chunks[0][0], "tokens": usage["completion_tokens"]}

    def stream_all(self, bodies: list[Body]) -> Run:
        """A client for each, all at once: their `seconds`, `tokens` and mean `first`."""
        began = time.perf_counter()
        with ThreadPoolExecutor(len(bodies)) as clients:
            runs = list(clients.map(self.stream, bodies))
        return {
            "seconds": time.perf_counter() - began,
            "tokens": sum(run["tokens"] for run in runs),
            "first": sum(run["first"] for run in runs) / len(runs),
        }

    def bytes_of(self, field: str) -> int:
        return resident_bytes(field, self.process.pid)

    def descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))


@contextlib.contextmanager
def running(bench: Bench, *words: object) -> Iterator[subprocess.Popen[str]]:
    log = bench.folder / f"{Path(str(words[0])).name}.log"
    with (
        log.open("w") as said,
        subprocess.Popen(
            list(map(str, words)), stdout=subprocess.PIPE, stderr=said, text=True
        ) as process,
    ):
        try:
            yield process
        except (OSError, ValueError, http.client.HTTPException) as failure:
            raise Failed(f"{failure!r}\n{log.read_text()[-3000:]}") from failure
        finally:
            process.terminate()


@contextlib.contextmanager
def overspill_server(bench: Bench, folder: Path, memory: int, **flags: object) -> Iterator[Server]:
    flags |= {"memory": memory, "port": 0, "offload_dir": bench.folder}
    named = [f"--{name}={value}" for name, value in flags.items()]
    with running(bench, bench.program("overspill"), "serve", folder, *named) as process:
        assert process.stdout
        server = Server(process, int(process.stdout.readline().rpartition(":")[2]))
        yield server
        if bench.checks_budgets and server.bytes_of("VmHWM") > memory:
            raise Failed(f"a peak of {server.bytes_of('VmHWM')} bytes broke {memory}")


def is_healthy(port: int) -> bool:
    with (
        contextlib.suppress(ConnectionRefusedError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == http.HTTPStatus.OK
    return False


@contextlib.contextmanager
def llama_server(bench: Bench, path: Path, slots: int, tokens: int) -> Iterator[Server]:
    """With so many slots of so many tokens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", port, "--threads", THREADS, "--parallel", slots]
    flags += ["--ctx-size", slots * tokens]
    with running(bench, LLAMA_SERVER_PROGRAM, "--model", path, *flags) as process:
        while not is_healthy(port):
            if process.poll() is not None:
                raise OSError("llama-server did not start")
            time.sleep(0.1)
        yield Server(process, port)
