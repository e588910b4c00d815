"""The library's calls on several ranks, made through the Python package."""

import dataclasses
import json
import sys

import models
import parity
import pytest
from command import script

ROWS = models.rows([9, 14, 6, 31, 4])
NAME = "model.layers.1.mlp.down_proj.weight"
PRELUDE = f"""
    import json
    folder, output, rows, name = *sys.argv[1:3], {ROWS}, {NAME!r}
    def open_engine(**options):
        options |= {{"learning_rate": 1e-3, "threads": 1, "save_dtype": "f32", "progress": False}}
        return overspill.initialize(folder, **options)
    def tell(engine, *results):
        with open(f"{{output}}/{{engine.rank}}.json", "w") as file:
            json.dump(results, file)
"""


@pytest.fixture
def run(on, tmp_path):
    """What each rank told."""

    def run_program(ranks, program):
        python = dataclasses.replace(on(ranks), program=sys.executable)
        python(*script(PRELUDE + program), models.folder("llama"), tmp_path)
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]

    return run_program


@pytest.mark.parametrize("options", [{"zero_stage": 2}, {"zero_stage": 3, "lora_rank": 2}])
def test_nothing_between_steps_changes_them(run, tmp_path, options):
    told = run(
        3,
        f"""
    def train(engine, between):
        losses = []
        for step in range(4):  # in the last two, a rank has no rows
            losses.append(engine.train_batch(rows[step:][engine.rank :: 3]))
            between(engine, step)
        return losses

    def meddle(engine, step):
        engine.generate(rows, max_new_tokens=2) if step % 2 else engine.evaluate(rows)
        engine.set_parameter(name, engine.get_parameter(name))
        engine.save_checkpoint(output, "checkpoint")
        engine.load_checkpoint(output, "checkpoint")
        try:
            engine.train_batch([{{"input_ids": [1, 2, 9999 if engine.rank == 2 else 3]}}])
        except overspill.OverspillError as error:
            refusals.append(str(error))

    refusals, losses = [], []
    for label, between in [("plain", lambda *_: None), ("meddled", meddle)]:
        with open_engine(**{options}) as engine:
            losses.append(train(engine, between))
            engine.save_pretrained(f"{{output}}/{{label}}")
            tell(engine, losses, refusals)
    """,
    )
    assert told[0] == told[1] == told[2]
    (plain, meddled), refusals = told[0]
    assert plain == meddled
    assert len(refusals) == 4
    assert all(text.startswith("rank 2: ") and "9999" in text for text in refusals)
    weights = [parity.read_weights(tmp_path / label) for label in ("plain", "meddled")]
    assert parity.distance(*weights) == 0


def test_a_rank_may_leave_training_on_its_own(run):
    """As it must when one of its rows is too long to be read beside the placement."""
    told = run(
        2,
        """
    losses = []
    for leaving in (None, 1):
        with open_engine() as engine:
            engine.train_batch(rows[engine.rank :: 2])
            if engine.rank == leaving:
                engine.eval().train()
            losses.append(engine.train_batch(rows[engine.rank :: 2]))
            tell(engine, *losses)
    """,
    )
    assert told == [[told[0][0]] * 2] * 2


def test_rows_of_a_parameter_cross_owners(run):
    told = run(
        3,
        """
    with open_engine(zero_stage=3) as engine:
        before = engine.get_parameter(name)
        engine.set_parameter(name, before[15:45] * (2 + engine.rank), slice(15, 45))
        tell(engine, before.tolist(), engine.get_parameter(name, slice(10, 50)).tolist())
    """,
    )
    expected = parity.read_weights(models.folder("llama"))[NAME]
    changed = expected.clone()
    changed[15:45] *= 2  # rank 0's values
    assert told == [[expected.tolist(), changed[10:50].tolist()]] * 3


@pytest.mark.quick
def test_ranks_that_make_different_calls_are_told(run):
    told = run(
        2,
        """
    with open_engine() as engine:
        try:
            engine.evaluate(rows) if engine.rank else engine.train_batch(rows)
        except overspill.UsageError as error:
            tell(engine, str(error), engine.evaluate(rows)["tokens"])
    """,
    )
    assert told[0] == told[1]
    assert "every rank must make the same calls" in told[0][0]
    assert told[0][1] == sum(len(row["input_ids"]) - 1 for row in ROWS)
