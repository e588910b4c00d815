"""A seeded sample of the benchmarks' sweep over transformers' architectures."""

import random
import sys

from command import ROOT

sys.path.insert(0, str(ROOT))

from bench.support import architectures

# A recurrent model, experts with biases, and a table that is sliced and multiplied.
UNUSUAL = ["causal/mamba", "causal/gpt_oss", "masked/deberta-v2"]


def test_a_sample_agrees_with_plain_pytorch(folder):
    names = UNUSUAL + random.Random(0).sample(architectures.NAMES, 10)
    verdicts = dict(architectures.sweep(folder, names))
    tried = {name: each for name, each in verdicts.items() if each.outcome != "untried"}
    assert len(tried) >= 10, verdicts
    assert {name: each for name, each in tried.items() if each.outcome != "exact"} == {}
