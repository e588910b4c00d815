"""Input past a limit is refused by name, within the budget."""

import os
import shutil

import limits
import pytest
from fuzz import seeds


@pytest.mark.memory
@pytest.mark.parametrize("name", limits.CASES)
def test_input_past_a_limit_is_refused(overspill, tmp_path, name):
    case = limits.CASES[name]
    result = overspill(*case.prepare(tmp_path), status=1)
    shutil.rmtree(tmp_path)
    assert case.message in result.stderr
    assert result.peak_bytes <= case.budget_bytes


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer.json", "chat_template.jinja", "added_tokens.json"]
)
def test_a_file_that_might_never_end_is_refused(overspill, tmp_path, name):
    model = seeds.write_model(tmp_path / "model", {name: None})
    os.mkfifo(model / name)
    result = overspill("generate", model, "--input", model / "rows", status=1)
    assert f"{name} is not a regular file" in result.stderr
