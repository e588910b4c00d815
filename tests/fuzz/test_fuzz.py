"""The fuzzer's targets on its seeds, on damaged copies of them, and on what it has found."""

import random
import subprocess

import pytest
import seeds

DAMAGED_COPIES = 150


@pytest.fixture(scope="module")
def prepared(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    return folder, seeds.prepare(folder, build / "overspill")


@pytest.fixture(scope="module")
def replay(build, prepared):
    """Gives, for each input, why it was refused, or "" if it was accepted."""
    folder, _ = prepared

    def run(target, inputs):
        for i, contents in enumerate(inputs):
            (folder / f"{target}-{i}").write_bytes(contents)
        line = [build / "tests/fuzz/replay", target, *(f"{target}-{i}" for i in range(len(inputs)))]
        done = subprocess.run(line, cwd=folder, capture_output=True, check=False)
        causes = done.stdout.decode(errors="replace").split("\n")[:-1]
        assert done.returncode == 0, f"{folder}/{target}-{len(causes)}: {done.stderr.decode()}"
        return causes

    return run


@pytest.mark.parametrize("target", seeds.SOURCES)
def test_seeds_are_accepted_and_damage_is_survived(prepared, replay, target):
    sound, rng = prepared[1][target], random.Random(0)
    assert replay(target, sound) == [""] * len(sound)
    opens_engines = target in ("plan", "gguf_plan", "checkpoint")
    count = DAMAGED_COPIES // (5 if opens_engines else 1)
    assert any(replay(target, [seeds.damaged(rng.choice(sound), rng) for _ in range(count)]))


# A target, a change to the last of its seeds that allows it, and the refusal that it must meet.
FINDINGS = [
    ("safetensors", b"[24, 32]", b"[24, -9223372036854775808]", "do not agree"),
    ("checkpoint", b'"steps": 1', b'"steps": 9223372036854775807', "a count past 2^62"),
    ("tokenizer", b'"start": 1', b'"start": 2147483647', 'the decoder "Strip" is not supported'),
    ("pickle", b"}q\x00(X\x10", b"}r\xff\xff\x0f\x00(X\x10", "is damaged"),
]


@pytest.mark.parametrize(
    ("target", "old", "new", "cause"), FINDINGS, ids=[row[0] for row in FINDINGS]
)
def test_findings_stay_fixed(prepared, replay, target, old, new, cause):
    seed = next(seed for seed in reversed(prepared[1][target]) if old in seed)
    assert cause in replay(target, [seed.replace(old, new, 1)])[0]
