"""Input past a limit is refused by name, within the budget."""

import os
import shutil

import limits
import pytest
import seeds

# Not among limits.CASES, which are timed: these are read up to the limit, and that takes seconds.
LONG_LINES = {"longer than 256 MiB": (256 << 20) + 1, "longer than 1 GiB": (1 << 30) + 1}


@pytest.mark.memory
@pytest.mark.parametrize("name", limits.CASES)
def test_input_past_a_limit_is_refused(overspill, tmp_path, name):
    case = limits.CASES[name]
    result = overspill(*case.prepare(tmp_path), status=1)
    shutil.rmtree(tmp_path)
    assert case.message in result.stderr
    assert result.peak_bytes <= case.budget_bytes


@pytest.mark.parametrize(("message", "line_bytes"), LONG_LINES.items())
def test_a_long_line_is_refused_whatever_the_budget(overspill, tmp_path, message, line_bytes):
    model, prompts = seeds.write_model(tmp_path / "model", {}), tmp_path / "prompts.txt"
    prompts.write_text("aa")
    os.truncate(prompts, line_bytes)
    result = overspill("generate", model, "--input", prompts, memory="32GiB", status=1)
    assert f"{prompts}:1: " in result.stderr
    assert message in result.stderr


def test_an_inline_deepspeed_configuration_is_under_16_kib(overspill, tmp_path):
    model = seeds.write_model(tmp_path / "model", {})
    command = ("eval", model, "--data", model / "ids")
    overspill(*command, deepspeed="{}".ljust(16_383))
    assert "16383" in overspill(*command, deepspeed="{}".ljust(16_384), status=2).stderr


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer.json", "chat_template.jinja", "added_tokens.json"]
)
def test_a_file_that_might_never_end_is_refused(overspill, tmp_path, name):
    model = seeds.write_model(tmp_path / "model", {name: None})
    os.mkfifo(model / name)
    result = overspill("generate", model, "--input", model / "rows", status=1)
    assert f"{name} is not a regular file" in result.stderr
