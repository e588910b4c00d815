"""The command at a terminal: a pty that is its controlling one, with a user at the other end."""

import os
import pty
import select
import subprocess
import termios

from command import PATIENCE_SECONDS


class Terminal:
    def __init__(self, command, *arguments, stdout=None, **flags):
        self.ours, self.theirs = pty.openpty()
        termios.tcsetwinsize(self.theirs, (24, 80))
        self.first_modes, self.seen = self.modes(), b""
        os.set_blocking(self.ours, False)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command.line(*arguments, **flags)],
            stdin=self.theirs,
            stdout=stdout or self.theirs,
            stderr=self.theirs,
            env=command.environment({"TERM": "xterm", "EDITRC": os.devnull}),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_failure):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)

    def modes(self):
        return termios.tcgetattr(self.theirs)

    def type(self, keys, until=None):
        """Sends keys at once, and reads on until what is shown from then on ends in `until`."""
        start = len(self.seen)
        while keys or (until and not self.seen[start:].endswith(until)):
            ready = select.select([self.ours], [self.ours] * bool(keys), [], PATIENCE_SECONDS)
            assert any(ready), self.seen[-2000:]
            if ready[0]:
                self.seen += os.read(self.ours, 1 << 16)
            if ready[1]:
                keys = keys[os.write(self.ours, keys[:1024]) :]
        return self.seen[start:]

    def finish(self):
        """Reads all that is left, and gives the exit status."""
        while True:
            ended = self.process.poll() is not None
            if select.select([self.ours], [], [], 0 if ended else 0.05)[0]:
                self.seen += os.read(self.ours, 1 << 16)
            elif ended:
                return self.process.returncode
