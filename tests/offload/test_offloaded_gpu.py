"""Runs on_card_double.py, in a process of its own, since the double changes PyTorch for good."""

import subprocess
import sys
from pathlib import Path


def test_on_the_double_of_a_card():
    cases = Path(__file__).with_name("on_card_double.py")
    line = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
