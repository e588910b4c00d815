"""examples/embed.c, which the build links to the shared library."""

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
