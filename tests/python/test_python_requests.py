"""Threads that share an engine."""

import threading
from concurrent.futures import ThreadPoolExecutor

import models
import pydantic
import pytest

import overspill as osp

SETTINGS = {"max_new_tokens": 40, "temperature": 1.5, "ignore_eos": True}


@pytest.fixture
def engine(open_engine, model):
    return open_engine(model, opener=osp.init_inference, threads=1)


def test_threads_share_passes_and_get_what_generate_gives(engine):
    rows = [row | SETTINGS | {"seed": i} for i, row in enumerate(models.rows([9] * 8))]
    expected = engine.generate(rows)
    before, barrier = engine.report()["passes"], threading.Barrier(len(rows))

    def ask(row):
        request = engine.submit(row, top_logprobs=2)
        barrier.wait()
        return request.result(), request.usage

    with ThreadPoolExecutor(len(rows)) as pool:
        for row, ([reply], usage) in zip(expected, pool.map(ask, rows), strict=True):
            assert (reply.text, reply.token_ids) == (row["generated_text"], row["token_ids"])
            assert reply.logprobs == pytest.approx(row["logprobs"], rel=1e-7)
            assert ([len(top) for top in reply.top_logprobs], usage) == ([2] * 40, (9, 0, 40))
    assert engine.report()["passes"] - before <= 2 * 40
    assert engine.generate(rows) == expected


class Verdict(pydantic.BaseModel):
    wet: bool


def test_a_request_takes_a_pydantic_class(engine):
    (reply,) = engine.submit("a", json_schema=Verdict).result()
    Verdict.model_validate_json(reply.text)


def test_a_fault_or_a_cancellation_ends_one_request(engine):
    faulty, unwanted = engine.submit("a", temperature=-1), engine.submit("b", **SETTINGS)
    wanted = iter(engine.submit("c", **SETTINGS))
    first = next(wanted)
    with pytest.raises(osp.UsageError, match="2 unfinished requests"):
        engine.generate("a")
    unwanted.cancel()
    assert sum(len(piece.token_ids) for piece in [first, *wanted]) == 40
    with pytest.raises(osp.OverspillError, match="temperature"):
        faulty.result()
    with pytest.raises(osp.StoppedError):
        unwanted.result()

    for _ in engine.submit("d", **SETTINGS):
        break
    assert engine.generate("a", max_new_tokens=1)


def test_closing_ends_the_requests(engine):
    request = iter(engine.submit("a", **SETTINGS))
    next(request)
    engine.close()
    with pytest.raises(osp.StoppedError, match="closed"):
        list(request)
