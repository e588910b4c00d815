"""Who can reach the server, its limits, and clients that misbehave: all on loopback."""

import contextlib
import http.client
import json
import signal
import socket
import time
from pathlib import Path

import openai
import pytest
import serving
from serving import ENDLESS, Server

KEY = "sesame-4711"
SHORT = {"prompt": "a secret prompt", "max_tokens": 2}
ALLOWED = "http://localhost:3000"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An endless request takes minutes to fill its context."""
    return serving.talker(tmp_path_factory.mktemp("served") / "m", max_position_embeddings=131072)


@pytest.fixture(scope="module")
def server(overspill, folder):
    flags = {"allow_origin": ALLOWED, "allow_host": "proxy.test", "max_requests": 3}
    with Server(overspill, folder, memory="80MiB", batch_size=2, **flags) as running:
        yield running


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def head_of(length, *headers):
    lines = ["POST /v1/completions HTTP/1.1", "Host: localhost", *headers]
    return "\r\n".join(
        [*lines, *([f"Content-Length: {length}"] if length else []), "\r\n"]
    ).encode()


def status_once_there_is_room(server):
    """A client that leaves frees its place at the next pass, which may not have come yet."""
    while (status := server.send("POST", "/v1/completions", SHORT)[0]) == 429:
        pass
    return status


# ---- Who may


def test_it_says_where_it_listens_and_nothing_else(overspill, folder):
    with Server(overspill, folder, served_model_name="mine") as server:
        assert server.url == f"http://127.0.0.1:{server.port}"
        assert server.send("GET", "/health")[0] == 200
        assert server.client.models.retrieve("mine").max_model_len == 131072
        assert [server.send("GET", path)[0] for path in ("/", "/v1/completions")] == [404, 405]
        taken = overspill("serve", folder, port=server.port, status=1)
        assert "Address already in use" in taken.stderr
        server.process.terminate()
        assert (server.process.stdout.read(), server.process.wait()) == ("", 0)


def test_another_address_needs_a_key(overspill, folder):
    """A dry run opens no socket."""
    line, blank = ["serve", folder, "--host", "0.0.0.0", "--dry-run"], {"OVERSPILL_API_KEY": ""}
    assert "needs a key" in overspill(*line, env=blank, status=2).stderr
    assert "Plan to" in overspill(*line, env={"OVERSPILL_API_KEY": KEY}).stdout


@pytest.mark.parametrize("how", [{"api_key": KEY}, {"env": {"OVERSPILL_API_KEY": KEY}}])
def test_a_key_is_demanded_and_never_shown(overspill, folder, how):
    with Server(overspill, folder, key=KEY, **how) as server:
        assert server.complete(**SHORT).usage.completion_tokens == 2
        for wrong in (
            "",
            KEY,
            f"Bearer {KEY[:-1]}",
            f"Bearer {KEY * 2}",
            "Bearer ",
            f"Basic {KEY}",
        ):
            status, _, answer = server.send("POST", "/v1/completions", SHORT, Authorization=wrong)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        assert [server.send("GET", path)[0] for path in ("/v1/models", "/health")] == [401, 200]
        shown = server.said() + Path(f"/proc/{server.process.pid}/cmdline").read_text()
        assert KEY not in shown
        assert "secret" not in shown


def test_a_name_that_a_page_points_at_loopback_is_refused(server):
    def status(host):
        return server.send("POST", "/v1/completions", SHORT, Host=host)[0]

    own = ["localhost", "LocalHost:80", "127.0.0.1:8000", "[::1]:8000", "proxy.test:443"]
    foreign = [
        "page.test",
        "localhost.page.test",
        "127.0.0.1.page.test",
        "localhost:1@page.test",
        "",
    ]
    assert ({*map(status, own)}, {*map(status, foreign)}) == ({200}, {403})


def test_only_an_allowed_page_gets_through(server):
    for origin in ("http://page.test", "null", "http://localhost:30001", server.url):
        for method in ("POST", "OPTIONS"):
            status, headers, _ = server.send(method, "/v1/completions", SHORT, Origin=origin)
            assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)
    status, headers, _ = server.send(
        "OPTIONS", "/v1/completions", Origin=ALLOWED, Access_Control_Request_Headers="authorization"
    )
    assert (status, headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    status, headers, _ = server.send("POST", "/v1/completions", SHORT, Origin=ALLOWED)
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, ALLOWED)


def test_ranks_are_refused(on, folder):
    assert "ranks cannot share requests" in on(2)("serve", folder, port=0, status=None).stderr


# ---- Limits


def test_a_large_body_is_refused_however_it_comes(server):
    with server.connect() as connection:
        connection.sendall(head_of(1 << 40))
        assert response_on(connection)[0] == 413
    assert server.send("POST", "/v1/completions", {"prompt": "a" * (20 << 20)})[0] == 413
    assert server.send("POST", "/v1/completions", iter([b" " * 65536] * 99))[0] == 413
    assert server.send("POST", "/v1/completions", {"prompt": [[]] * 50000})[0] == 413
    assert (
        server.send(
            "POST",
            "/v1/completions",
            SHORT | {"prompt": [[1] * 999] * 9, "n": 128, "echo": True, "logprobs": 20},
        )[0]
        == 413
    )


def test_a_full_queue_refuses_until_a_client_leaves(server):
    with contextlib.ExitStack() as clients:
        for _ in range(2):
            running = clients.enter_context(server.begin("POST", "/v1/completions", ENDLESS))
            assert running.readline().startswith(b"data: ")
        clients.enter_context(server.begin("POST", "/v1/completions", ENDLESS))  # it waits
        with pytest.raises(openai.RateLimitError):
            server.complete(**SHORT)
        assert server.send("GET", "/health")[0] == 200
    assert status_once_there_is_room(server) == 200


def test_a_client_that_leaves_before_any_answer_frees_its_slot(server):
    body = json.dumps(ENDLESS | {"stream": False}).encode()
    for _ in range(5):
        with server.connect() as connection:
            connection.sendall(head_of(len(body)) + body)
            server.send("GET", "/health")
    assert status_once_there_is_room(server) == 200


def test_a_burst_of_connections_is_read_before_any_counts_as_idle(server):
    with contextlib.ExitStack() as clients:
        server.process.send_signal(signal.SIGSTOP)
        burst = [clients.enter_context(server.connect()) for _ in range(120)]
        for connection in burst:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n")
            connection.sendall(b"X-Padding: " + b"x" * 12000 + b"\r\n\r\n")
        server.process.send_signal(signal.SIGCONT)
        assert {connection.recv(12) for connection in burst} == {b"HTTP/1.1 200"}


@pytest.mark.memory
def test_slow_and_silent_clients_hold_nothing_up(server):
    with contextlib.ExitStack() as clients:
        deaf = clients.enter_context(server.connect())
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        body = json.dumps(ENDLESS | {"logprobs": 20}).encode()
        deaf.sendall(head_of(len(body)) + body)
        for index in range(300):
            connection = clients.enter_context(server.connect())
            with contextlib.suppress(ConnectionError):  # it has had to give way already
                connection.sendall(
                    [b"", b"POST /v1/comp", head_of(200000) + b" " * 150000][index % 3]
                )
        assert server.send("POST", "/v1/completions", SHORT | {"user": "x" * 150000})[0] == 200
    assert server.peak_bytes() <= 80 << 20


def test_a_signal_cancels_what_does_not_finish(overspill, folder):
    with Server(overspill, folder) as server:
        endless, finite = server.complete(**ENDLESS), server.complete(**ENDLESS, max_tokens=200)
        next(endless)
        server.process.send_signal(signal.SIGTERM)
        assert list(finite)[-1].choices[0].finish_reason == "length"
        server.process.send_signal(signal.SIGSTOP)  # so that its time to finish costs no work
        time.sleep(3)
        server.process.send_signal(signal.SIGCONT)
        with pytest.raises(openai.APIError, match=r"cancelled|stopped"):
            list(endless)
        assert server.process.wait() == 0
