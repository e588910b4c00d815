"""The Python engine under mpirun."""

import dataclasses
import json
import sys

import models
import parity
import pytest
from command import script

GROWN = models.VOCABULARY + 45
ROWS = models.rows([9, 14, 6], vocabulary=GROWN)


@pytest.fixture
def python_on_two(on):
    return dataclasses.replace(on(2), program=sys.executable)


def test_each_rank_brings_its_rows_and_all_get_the_results(python_on_two, tmp_path):
    program = f"""
    import json
    folder, output, rows = *sys.argv[1:], {ROWS}
    with overspill.initialize(folder, dtype="f32", learning_rate=1e-3) as engine:
        engine.resize_token_embeddings({GROWN})
        engine.save_pretrained(output + "/start")
        loss = engine.train_batch(rows[engine.rank :: engine.world_size])
        engine.save_checkpoint(output, "checkpoint")
        engine.save_pretrained(output + "/tuned")
    with overspill.initialize(folder, dtype="f32", learning_rate=1e-3) as engine:
        engine.load_checkpoint(output, "checkpoint")
        samples = engine.generate(rows, max_new_tokens=3, ignore_eos=True)
        with open(f"{{output}}/{{engine.rank}}.json", "w") as file:
            json.dump([engine.world_size, loss, engine.evaluate(rows)["loss"], samples], file)
    """
    python_on_two(*script(program), models.folder("llama"), tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    ranks, *losses, samples = first
    start, tuned = (models.load(tmp_path / name) for name in ("start", "tuned"))
    expected = [parity.mean_loss(each, ROWS)[0].item() for each in (start, tuned)]
    assert (ranks, losses) == (2, pytest.approx(expected, rel=parity.ROUNDING))
    assert losses[1] < losses[0]
    parity.assert_greedy(tuned, samples, 3)


def test_callbacks_that_generate_on_all_ranks_change_no_bit(python_on_two, tmp_path):
    program = f"""
    folder, output, rows = *sys.argv[1:], {models.rows([9, 14, 6])}
    for name in ("plain", "watched"):
        with overspill.initialize(folder, max_steps=3, eval_steps=2, zero_stage=3) as engine:
            def watch(event):
                print(len(engine.generate(rows, max_new_tokens=2)), "samples", flush=True)
                engine.save_pretrained(output + "/latest")
            hooks = dict(callbacks=[watch], on_evaluation=watch) if name == "watched" else dict()
            engine.fit(rows, f"{{output}}/{{name}}", eval_rows=rows, **hooks)
    """
    printed = python_on_two(*script(program), models.folder("llama"), tmp_path).stdout
    assert printed.count("samples") == 2 * (3 + 2)
    names = ("plain", "watched", "latest")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in names}) == 1


def test_an_exception_on_one_rank_ends_the_job(python_on_two):
    program = """
    with overspill.initialize(sys.argv[1]) as engine:
        engine.train_batch([[1, 2, 3 // (1 - engine.rank)]])
    """
    result = python_on_two(*script(program), models.folder("llama"), status=1)
    assert "ZeroDivisionError" in result.stderr
