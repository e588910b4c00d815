"""The Python engine: the command's results, from the objects that Python programs hold."""

import datetime
import json
import logging

import datasets
import models
import numpy as np
import parity
import pytest
import torch
import transformers
from command import ROOT, script
from safetensors.numpy import load_file

import overspill as osp

ROWS = models.rows([9, 14, 6, 11, 8, 13, 7])
PROMPTS = models.rows([5, 9, 3], seed=1)
CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2, "warmup_max_lr": "auto"}},
    "bf16": {"enabled": "auto"},
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.fixture(scope="module")
def llama():
    return models.folder("llama")


def values(engine):
    return {name: value.tobytes() for name, value in engine.named_parameters()}


def exported(folder):
    return next(folder.glob("*.safetensors")).read_bytes()


@pytest.mark.quick
@pytest.mark.parametrize("extra", [{}, {"lora_rank": 2, "lora_dropout": 0.1}], ids=["full", "lora"])
def test_fit_gives_the_commands_bits(overspill, open_engine, llama, tmp_path, extra):
    flags = {"learning_rate": 1e-3, "per_device_train_batch_size": 3} | extra
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(CONFIG))
    theirs = tmp_path / "theirs"
    overspill(
        "train", llama, data=data, eval_data=data, output_dir=theirs, deepspeed=config, **flags
    )
    log = [row for row in parity.read_log(theirs) if "loss" in row]

    cases = [(datasets.Dataset.from_list(ROWS), CONFIG), (iter(ROWS), config), (str(data), CONFIG)]
    for index, (rows, given) in enumerate(cases):
        heard, ours = [], tmp_path / str(index)
        engine = open_engine(llama, given, **flags)
        steps = engine.fit(rows, ours, eval_rows=data, callbacks=[heard.append])
        assert exported(ours) == exported(theirs)
        assert heard == steps
        assert [(s.step, s.loss, s.grad_norm, s.learning_rate, s.tokens) for s in steps] == [
            (r["step"], r["loss"], r["grad_norm"], r["learning_rate"], r["tokens"]) for r in log
        ]


def test_steps_with_switches_between_give_the_commands_bits(
    overspill, open_engine, llama, tmp_path
):
    flags = {"learning_rate": 1e-3, "max_steps": 3, "dtype": "bf16", "save_dtype": "f32"}
    theirs = tmp_path / "theirs"
    log = parity.train(overspill, llama, ROWS[:6], theirs, per_device_train_batch_size=2, **flags)
    engine = open_engine(llama, **flags)
    for step in range(3):
        assert engine.train().training
        assert engine.train_batch(ROWS[2 * step : 2 * step + 2]) == log[step]["loss"]
        assert not engine.eval().training
        engine.generate(PROMPTS, max_new_tokens=2)
    engine.free_optimizer_and_scheduler()
    engine.save_pretrained(tmp_path / "ours")
    assert exported(tmp_path / "ours") == exported(theirs)
    with pytest.raises(osp.UsageError, match="has been freed"):
        engine.train_batch(ROWS)


@pytest.mark.quick
def test_inference_gives_the_commands_bits(overspill, open_engine, text_model, tmp_path):
    engine = open_engine(text_model, CONFIG, opener=osp.init_inference, max_new_tokens=5)
    prompts = models.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "é", "id": 4}, *PROMPTS])
    sampling = {"temperature": 0.9, "top_k": 30, "seed": 3, "max_new_tokens": 12}
    expected = overspill("generate", text_model, "--input", prompts, **sampling).rows
    assert engine.generate([{"prompt": "é", "id": 4}, *PROMPTS], **sampling) == expected
    assert "".join(engine.stream("é", **sampling)) == expected[0]["generated_text"]
    pieces, rows = [], []
    engine.generate(prompts, on_text=pieces.append, on_row=rows.append, **sampling)
    assert ("".join(pieces), rows) == ("".join(row["generated_text"] for row in expected), expected)

    # The options of one call end with it, even if one of them was refused.
    with pytest.raises(osp.UsageError, match="cannot change once the engine is open"):
        engine.generate("é", temperature=2, memory="1GiB")
    greedy = overspill("generate", text_model, "--input", prompts, max_new_tokens=5).rows
    assert engine.generate(prompts) == greedy

    data = models.write_rows(tmp_path / "rows.jsonl", [{"text": "a b c"}, *ROWS])
    assert [engine.evaluate(["a b c", *ROWS])] == overspill("eval", text_model, data=data).rows
    assert engine.tokenize(data) == overspill("tokenize", text_model, "--input", data).rows
    assert engine.report()["trained_parameters"] == 0
    for call in (engine.train, lambda: engine.train_batch(ROWS)):
        with pytest.raises(osp.UsageError, match="builds no optimizer"):
            call()


def test_rows_may_come_in_any_usual_form(open_engine, text_model):
    engine = open_engine(text_model, opener=osp.init_inference)
    texts = ["one", "and a second"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model, pad_token="!")
    ids = tokenizer(texts)["input_ids"]
    unused = {"when": datetime.date(2020, 1, 2), "score": float("nan"), "picture": b"\xff"}
    for rows in [
        ids,
        [np.array(row) for row in ids],
        [{"input_ids": torch.tensor(row)} | unused for row in ids],
        tokenizer(texts, padding=True, return_tensors="pt"),
        tokenizer(texts, padding=True, padding_side="left", return_tensors="np"),
        datasets.Dataset.from_dict(dict(tokenizer(texts, padding=True))).with_format("torch"),
    ]:
        assert engine.tokenize(rows) == [{"input_ids": row, "labels": row} for row in ids]
    table = datasets.Dataset.from_dict({"text": texts, "score": [1.0, None]})
    for rows in [texts, table, table[:], table.to_pandas(), table.to_iterable_dataset()]:
        ended = [[*row, tokenizer.eos_token_id] for row in ids]
        assert [row["input_ids"] for row in engine.tokenize(rows)] == ended
    assert len(engine.tokenize({"text": "one row"})) == 1


def test_errors_are_exceptions_and_the_engine_goes_on(open_engine, llama, tmp_path):
    for kind, message, arguments, options in [
        (osp.UsageError, "did you mean --memory", [llama], {"memry": 1}),
        (osp.UsageError, "NUL", [f"{llama}\0"], {}),
        (osp.UsageError, "OffloadAdamW", [torch.nn.Linear(1, 1)], {}),
        (osp.InputError, "absent", [tmp_path / "absent"], {}),
        (osp.UnsupportedError, "Lamb", [llama, {"optimizer": {"type": "Lamb"}}], {}),
    ]:
        with pytest.raises(kind, match=message):
            open_engine(*arguments, **options)
    with pytest.raises(osp.BudgetError, match="would do"):
        open_engine(llama, memory="1MiB").train_batch(ROWS)

    def failing_rows():
        yield ROWS[0]
        raise ZeroDivisionError

    engine = open_engine(llama, dtype=torch.float32)
    with pytest.raises(ZeroDivisionError):
        engine.train_batch(failing_rows())
    for rows, message in [
        ([ROWS[0], [1, 999]], r"rows:2: input_ids\[1\] is 999"),
        ([3], "a row is"),
        ({"input_ids": [[1, 2]], "labels": []}, "has 1 rows"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "attention_mask has 1 items"),
    ]:
        with pytest.raises(osp.InputError, match=message):
            engine.train_batch(rows)
    with pytest.raises(osp.InputError) as refusal:
        engine.generate([PROMPTS[0], [5] * 300], max_new_tokens=1, ignore_eos=True)
    assert [row["finish_reason"] for row in refusal.value.rows] == ["length", "error"]

    step = engine.train_step(ROWS)
    loss, targets = parity.mean_loss(models.load(llama), ROWS)
    assert (step.step, step.tokens) == (1, targets)
    assert step.loss == pytest.approx(loss.item(), rel=parity.ROUNDING)


@pytest.mark.parametrize("name", ["qwen4_moe_text", "gpt_oss"])
def test_parameters_are_set_in_transformers_shapes(open_engine, name):
    folder, rows = models.folder(name), models.rows([20, 5])
    engine, reference = open_engine(folder, dtype="f32"), models.load(folder)
    for each, parameter in reference.named_parameters():
        parameter.data *= 0.9
        engine.set_parameter(each, parameter)
    expected = parity.mean_loss(reference, rows)[0].item()
    assert engine.train_batch(rows) == pytest.approx(expected, rel=1e-5)
    bank = "model.layers.0.mlp.experts.down_proj"
    with pytest.raises(osp.UsageError, match="needs the shape"):
        engine.set_parameter(bank, reference.get_parameter(bank).mT[:, 1:])


def test_parameters_are_listed_read_and_replaced(open_engine):
    folder = models.folder("qwen3")
    reference = models.load(folder)
    engine = open_engine(folder, opener=osp.init_inference)
    assert engine.parameter_shapes() == {n: p.shape for n, p in reference.named_parameters()}
    assert values(engine) == {
        n: p.detach().numpy().tobytes() for n, p in reference.named_parameters()
    }

    query, norm = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"
    with torch.no_grad():
        reference.get_parameter(query).mul_(0.5)
        reference.get_parameter(norm).copy_(reference.get_parameter(norm).bfloat16())
        reference.lm_head.weight[-40:] = 0.25
    engine.set_parameter(query, np.asfortranarray(engine.get_parameter(query) * 0.5))
    engine.set_parameter(norm, reference.get_parameter(norm).bfloat16())
    engine.set_parameter("lm_head.weight", np.full((40, 60), 0.25), slice(-40, None))
    part = engine.get_parameter("model.embed_tokens.weight", slice(170, 173))
    assert np.array_equal(part, reference.lm_head.weight[170:173].detach())
    expected = parity.mean_loss(reference, ROWS)[0].item()
    assert engine.evaluate(ROWS)["loss"] == pytest.approx(expected, rel=parity.ROUNDING)

    for name, value, rows in [
        (query, np.zeros((60, 108)), slice(None)),
        (query, np.zeros((2, 60)), slice(0, 4, 2)),
        (norm, np.zeros(3), slice(3)),
        ("absent", np.zeros(3), slice(None)),
    ]:
        with pytest.raises(osp.UsageError, match=name):
            engine.set_parameter(name, value, rows)


def test_a_fresh_adapter_is_listed_and_changes_nothing(open_engine, llama):
    engine = open_engine(llama, dtype="f32", lora_rank=2, lora_target_modules=["q_proj", "v_proj"])
    assert sum("lora_" in name for name in engine.parameter_shapes()) == 8
    parity.assert_greedy(
        models.load(llama), engine.generate(PROMPTS, max_new_tokens=3, ignore_eos=True), 3
    )


@pytest.mark.parametrize("schedule", [None, "cosine"])
def test_a_checkpoint_of_a_run_by_epochs_loads(open_engine, llama, tmp_path, schedule):
    flags = {"per_device_train_batch_size": 3, "num_train_epochs": 2, "no_shuffle": True}
    flags |= {"learning_rate": 1e-3, "warmup_ratio": 0.3, "lr_scheduler_type": schedule}
    whole = open_engine(llama, save_steps=2, **flags)
    steps = whole.fit(ROWS[:6], tmp_path)
    parity.drop_export(tmp_path)

    with pytest.raises(osp.InputError, match="num_train_epochs was 2 and is now 5"):
        open_engine(llama, **flags | {"num_train_epochs": 5}).load_checkpoint(tmp_path)
    engine = open_engine(llama, **flags)
    engine.load_checkpoint(tmp_path)
    assert engine.global_steps == 2
    assert [engine.train_batch(ROWS[:3]), engine.train_batch(ROWS[3:6])] == [
        s.loss for s in steps[2:]
    ]
    assert values(engine) == values(whole)

    engine.save_checkpoint(tmp_path, "later")
    master = load_file(tmp_path / "later/master.safetensors")
    assert {name: value.tobytes() for name, value in master.items()} == values(whole)


@pytest.mark.parametrize("name", ["state.json", "optimizer.safetensors"])
def test_a_checkpoint_spares_a_file_that_only_has_its_name(open_engine, llama, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(osp.UsageError, match=name):
        open_engine(llama).save_checkpoint(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_callback_that_raises_or_stops_leaves_a_checkpoint(open_engine, llama, tmp_path):
    flags = {"max_steps": 6, "per_device_train_batch_size": 2, "resume": True}
    open_engine(llama, **flags).fit(ROWS, tmp_path / "whole")

    with pytest.raises(ZeroDivisionError):
        open_engine(llama, **flags).fit(ROWS, tmp_path, callbacks=[lambda s: 1 / (s.step - 2)])
    engine = open_engine(llama, **flags)
    with pytest.raises(osp.StoppedError, match="after step 3"):
        engine.fit(ROWS, tmp_path, callbacks=[lambda _: engine.stop()])
    assert [step.step for step in open_engine(llama, **flags).fit(ROWS, tmp_path)] == [4, 5, 6]
    assert exported(tmp_path) == exported(tmp_path / "whole")


def test_progress_is_printed_or_handed_over(open_engine, llama, tmp_path, capfd, caplog):
    heard = []
    with caplog.at_level(logging.INFO, "overspill"):
        open_engine(llama, max_steps=2, progress=heard.append).fit(ROWS, tmp_path / "quiet")
    assert [(p.done, p.total) for p in heard if p.unit == "steps"] == [(0, 2), (1, 2), (2, 2)]
    assert "Plan to train" in caplog.text
    assert capfd.readouterr() == ("", "")

    steps = open_engine(llama, max_steps=2, progress=True).fit(ROWS, tmp_path / "loud")
    printed = capfd.readouterr()
    assert "Plan to train" in printed.err
    assert f"training 2/2 steps, loss {steps[1].loss:.4f}" in printed.err
    assert not printed.out


def test_weights_that_are_read_once_are_not_kept_until_a_second_call(open_engine):
    engine, held, results = open_engine(models.folder("large"), opener=osp.init_inference), [], []
    for _ in range(2):
        results.append(engine.generate(PROMPTS, max_new_tokens=1))
        held.append(engine.report()["state"]["weights"])
    assert held[0]["resident_bytes"] == 0
    assert held[1]["resident_bytes"] == held[1]["bytes"]
    assert results[0] == results[1]


def test_a_dry_run_only_plans(open_engine, llama, tmp_path):
    engine = open_engine(llama, dry_run=True)
    assert engine.fit(ROWS, None) == []
    assert engine.plan().startswith("Plan to train")
    least = engine.report()["minimum_memory_bytes"]
    assert len(open_engine(llama, memory=least).fit(ROWS, tmp_path)) == 3


def test_the_example_of_a_whole_run(python, text_model, tmp_path):
    printed = python(ROOT / "examples/fine_tune.py", text_model, tmp_path / "tuned").stdout
    _, first, _, last = printed.split("\n")[0].split()
    assert float(last) < float(first)
    assert parity.distance(parity.read_weights(tmp_path / "tuned"), parity.read_weights(text_model))


def test_the_example_of_a_loop_goes_on_where_it_ended(python, text_model, tmp_path):
    words = [ROOT / "examples/training_loop.py", text_model, tmp_path / "tuned"]
    lines = (python(*words).stdout + python(*words).stdout).strip().split("\n")
    assert [line.split(",")[0] for line in lines] == [f"step {step}" for step in range(1, 7)]
    losses = [float(line.split()[3].rstrip(":")) for line in lines]
    assert losses == sorted(set(losses), reverse=True)


def test_a_set_of_names_means_the_same_to_every_process(python, llama, tmp_path):
    """PEFT keeps its targets in a set, whose order changes from one process to the next."""
    program = script("""
        targets = {"q_proj", "k_proj", "v_proj", "o_proj", "up_proj"}
        engine = overspill.initialize(sys.argv[1], lora_rank=2, lora_target_modules=targets)
        if sys.argv[3] == "load":
            engine.load_checkpoint(sys.argv[2])
        engine.train_batch([[1, 2, 3]])
        engine.save_checkpoint(sys.argv[2])
        print(engine.global_steps)
    """)
    python(*program, llama, tmp_path / "saved", "start", env={"PYTHONHASHSEED": 1})
    second = python(*program, llama, tmp_path / "saved", "load", env={"PYTHONHASHSEED": 2})
    assert second.stdout == "2\n"
