"""The choice of a token, against the distribution that transformers' generate would draw from."""

import json
import subprocess

import models
import pytest
import torch

SETTINGS = [
    {},
    {"repetition_penalty": 1.7},
    {"min_new_tokens": 4},
    {"min_new_tokens": 3},
    {"temperature": 0.5, "top_p": 0.5},
    {"do_sample": True},
    {"do_sample": True, "top_k": 0},
    {"do_sample": True, "top_k": 1},
    {"do_sample": True, "top_k": 10**6, "temperature": 2.5},
    {"do_sample": True, "top_k": 0, "top_p": 0.9},
    {"do_sample": True, "top_k": 0, "top_p": 0.0},
    {"do_sample": True, "top_k": 0, "top_p": 0.3, "temperature": 1.5},
    {"do_sample": True, "top_k": 7, "top_p": 0.8, "temperature": 0.7, "repetition_penalty": 1.3},
    {"do_sample": True, "top_k": 3, "min_new_tokens": 4, "repetition_penalty": 0.6},
    {"do_sample": True, "top_k": 0, "min_p": 0.05},
    {"do_sample": True, "top_k": 200, "typical_p": 0.3},
    {"do_sample": True, "top_k": 0, "epsilon_cutoff": 0.01},
    {"do_sample": True, "top_k": 0, "eta_cutoff": 0.05, "temperature": 1.2},
    {"do_sample": True, "typical_p": 0.2, "epsilon_cutoff": 0.9},
    {"do_sample": True, "temperature": 2.0, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.7},
]
PROMPT_TOKENS, NEW_TOKENS = 2, 3


@pytest.fixture(scope="module")
def draw(build):
    def run(logits, settings, draws, ids=(), status=0):
        arguments = [json.dumps(settings), draws, NEW_TOKENS, *ids]
        done = subprocess.run(
            [build / "tests/drive_sampling", *map(str, arguments)],
            input=logits.numpy().tobytes(),
            capture_output=True,
            check=False,
        )
        assert done.returncode == status, done.stderr
        if status:
            return done.stderr.decode()
        rows = [line.split() for line in done.stdout.splitlines()]
        assert len(rows) == draws
        return [(int(token), float(logprob), float(uniform)) for token, logprob, uniform in rows]

    return run


def reference_scores(logits, settings, ids):
    """What generate makes of `logits` after the prompt and new tokens in `ids`."""
    model = models.build("llama", vocab_size=len(logits), hidden_size=12, num_hidden_layers=1)
    forced = iter(ids[PROMPT_TOKENS:])

    def replace_logits(_module, _inputs, _output):
        token = next(forced, None)
        if token is None:
            return logits.clone().view(1, 1, -1)
        return torch.full((1, 1, len(logits)), -torch.inf).index_fill(2, torch.tensor(token), 0)

    model.lm_head.register_forward_hook(replace_logits)
    result = model.generate(
        torch.tensor([ids[:PROMPT_TOKENS]]),
        max_new_tokens=NEW_TOKENS + 1,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    )
    assert result.sequences[0, :-1].tolist() == ids
    return result.scores[-1][0].double()


def check_draws(draws, logits, scores, samples):
    probabilities = scores.softmax(0)
    ends = probabilities.cumsum(0)
    logprobs = logits.double().log_softmax(0)
    for token, logprob, uniform in draws:
        assert logprob == pytest.approx(logprobs[token].item(), abs=2e-6)
        if samples:
            assert probabilities[token] > 0
            assert ends[token] - probabilities[token] - 2e-5 <= uniform <= ends[token] + 2e-5
        else:
            assert token == scores.argmax()


@pytest.mark.parametrize("settings", SETTINGS, ids=json.dumps)
@pytest.mark.parametrize(("vocabulary", "draws", "shift"), [(97, 1000, -5), (262_147, 12, 0)])
def test_draws_follow_transformers(draw, settings, vocabulary, draws, shift):
    logits = 2.5 * torch.randn(vocabulary, generator=torch.Generator().manual_seed(1)) + shift
    logits[::13] = -torch.inf
    ranked = logits.argsort(descending=True).tolist()
    ids = [ranked[0], ranked[1], ranked[4], ranked[4], ranked[-20 - vocabulary // 13]]
    settings = settings | {"eos_token_id": [ranked[0], ranked[2]]}
    scores = reference_scores(logits, settings, ids)
    check_draws(draw(logits, settings, draws, ids), logits, scores, settings.get("do_sample"))


def test_tokens_that_tie_with_the_kth_stay(draw):
    logits = torch.tensor([1.0, 0.0, -0.0, -1.0, 0.0, 2.0, -3.0, -4.0])
    settings = {"do_sample": True, "top_k": 3, "eos_token_id": 7}
    scores = reference_scores(logits, settings, [0] * 5)
    check_draws(draw(logits, settings, 500), logits, scores, samples=True)


def test_top_p_keeps_as_many_tied_tokens_as_transformers(draw):
    logits = torch.zeros(16)
    settings = {"do_sample": True, "top_p": 0.3, "eos_token_id": 7}
    kept = reference_scores(logits, settings, [0] * 5).isfinite().sum()
    assert len({token for token, _, _ in draw(logits, settings, 500)}) == kept


def test_a_tiny_temperature_is_greedy(draw):
    logits = torch.tensor([10.0, 30.0, 29.0, -50.0])
    draws = draw(logits, {"do_sample": True, "temperature": 1e-37, "top_p": 0.9}, 50)
    assert {token for token, _, _ in draws} == {1}


@pytest.mark.parametrize(
    ("logits", "settings", "message"),
    [
        ([0, 1, torch.nan, 5], {}, "token 2 is NaN"),
        ([0, torch.inf, 1], {"do_sample": True}, "token 1 is infinite"),
        ([-torch.inf, -torch.inf], {}, "token 0 is infinite"),
        ([0, -torch.inf], {"min_new_tokens": 9, "eos_token_id": 0}, "no token to choose"),
        ([0, 1], {"do_sample": True, "top_p": 7}, "generation_config.json: top_p is 7"),
    ],
)
def test_failures_are_named(draw, logits, settings, message):
    assert message in draw(torch.tensor(logits, dtype=torch.float32), settings, 1, status=1)
