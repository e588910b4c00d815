"""The examples in C, which the build links to the shared library."""

import json
import re

import models
import parity
from command import Command


def test_the_example_trains_samples_and_saves(overspill, build, text_model, tmp_path):
    embed = Command(build / "tests/embed", overspill.cache)
    printed = embed(text_model, tmp_path / "tuned").stdout
    losses = [float(loss) for loss in re.findall(r"step \d, loss ([\d.]+):", printed)]
    assert len(losses) == 3
    assert losses[0] > losses[1] > losses[2]
    tuned = models.load(tmp_path / "tuned").state_dict()
    assert parity.distance(tuned, parity.read_weights(text_model)) > 0
    assert "absent" in embed(tmp_path / "absent", tmp_path / "other", status=1).stderr


def test_the_example_of_requests_answers_as_generate_does(overspill, build, model):
    settings = {"max_new_tokens": 4, "logit_bias": {"65": 100, "66": 100}, "temperature": 9}
    rows = [json.dumps(settings | {"prompt": text, "seed": 1}) for text in ("a", "b", "c")]
    printed = Command(build / "tests/requests_example", overspill.cache)(model, *rows).stdout
    expected = overspill("generate", model, "--input", "-", input="\n".join(rows)).rows
    for number, row in enumerate(expected):
        assert "".join(re.findall(rf"(?m)^{number}: (.*)", printed)) == row["generated_text"]
        assert f"{number} took 4 tokens" in printed
