"""The commands of docs/tutorial.md, as they stand there, on the real model."""

import json
import os
import re
import signal
import socket

import pytest
from command import ROOT, Command, read_until

PAGE = (ROOT / "docs/tutorial.md").read_text()


@pytest.mark.memory  # too slow under a sanitizer, which also would not fit its budgets
def test_the_tutorial(overspill, build, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", PAGE.replace("8000", str(port)))
    make_rows, show, before, train, after, serve, ask = blocks
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{build}:{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bash, strictly = Command("bash", overspill.cache), ("-e", "-o", "pipefail", "-c")

    bash(*strictly, make_rows)
    assert re.search(r'⟦\{"name": "\w+", "city": "\w+"\}<\|im_end\|>', bash(*strictly, show).stdout)
    assert int(bash(*strictly, before).stdout) == 0

    with bash.start_paced("-c", "exec " + train) as process:
        read_until(process.stderr, "gradient norm")
        process.send_signal(signal.SIGINT)
        assert "go on with --resume" in process.stderr.read()
    assert "Going on from" in bash(*strictly, train).stderr
    assert int(bash(*strictly, after).stdout) >= 7

    with bash.start("-c", "exec " + serve) as server:
        assert server.stdout.readline().strip() == f"http://127.0.0.1:{port}"
        answer = bash(*strictly, ask).stdout.strip()
        server.send_signal(signal.SIGINT)
    assert json.loads(answer) == {"name": "Alice", "city": "London"}
    assert f"It answers `{answer}`" in PAGE
