"""Training on several ranks: against PyTorch, against one rank, and bit for bit against itself."""

import json
import os

import models
import parity
import pytest
import recipes
import torch

AMPLE = 1 << 30
VOCABULARY = 2503
# No rank count divides these sizes, and the table and the MLP have several tiles each.
TILED = {"vocab_size": VOCABULARY, "intermediate_size": 1201, "tie_word_embeddings": True}
LENGTHS = [90, 7, 33, 65, 2, 120, 41, 18, 111, 5, 64, 23, 77]
ROWS = parity.mask_prompts(models.rows(LENGTHS, vocabulary=VOCABULARY))
SMALL_ROWS = parity.mask_prompts(models.rows(LENGTHS[:7]))
# Steps of 12 rows: every second one has a single row, and leaves the other ranks none.
RECIPE = {"max_steps": 4, "learning_rate": 1e-3, "weight_decay": 0.1, "save_dtype": "f32"}


class Runs:
    def __init__(self, scratch):
        self.scratch, self.count = scratch, 0

    def __call__(self, command, folder, rows=ROWS, step_rows=12, output=None, **flags):
        self.count += 1
        self.output = output or self.scratch / f"out{self.count}"
        report = self.scratch / "report.json"
        self.result = command(
            "train",
            folder,
            data=models.write_rows(self.scratch / "rows.jsonl", rows),
            output_dir=self.output,
            report=report,
            **RECIPE
            | {"per_device_train_batch_size": step_rows // getattr(command, "ranks", 1)}
            | {"threads": 1}
            | flags,
        )
        if self.result.returncode:
            return None
        self.report = json.loads(report.read_text())
        if "dry_run" in flags:
            return self.report["minimum_memory_bytes"]
        return recipes.Run(parity.read_log(self.output), parity.read_weights(self.output))


@pytest.fixture
def run(tmp_path):
    return Runs(tmp_path)


def assert_same_bits(ours, theirs):
    assert [row | parity.UNTIMED for row in ours.log] == [
        row | parity.UNTIMED for row in theirs.log
    ]
    assert ours.weights.keys() == theirs.weights.keys()
    for name, tensor in theirs.weights.items():
        assert torch.equal(ours.weights[name].view(torch.int32), tensor.view(torch.int32)), name


def assert_same_but_for_rounding(ours, theirs, folder):
    assert [row["tokens"] for row in ours.log] == [row["tokens"] for row in theirs.log]
    recipes.assert_same_run(ours, theirs, folder)


@pytest.fixture(scope="module")
def tiled():
    return models.folder("llama", **TILED)


@pytest.fixture(scope="module")
def alone(overspill, tiled, tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("alone"))(overspill, tiled, dtype="f32")


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_every_stage_matches_one_process(on, run, tiled, alone, ranks):
    runs = [run(on(ranks), tiled, dtype="f32", zero_stage=stage) for stage in range(4)]
    assert run.report["ranks"] == ranks
    assert_same_but_for_rounding(runs[0], alone, tiled)
    for other in runs[1:]:
        assert_same_bits(other, runs[0])


@pytest.mark.parametrize("name", [*models.FAMILIES, "opt-350m", "llama-biased"])
def test_gradients_match_pytorch(on, name, tmp_path):
    folder = models.folder(name)
    flags = {"per_device_train_batch_size": 3, "zero_stage": 3, "threads": 1}
    loss, gradients = parity.our_gradients(on(3), folder, SMALL_ROWS, tmp_path / "out", **flags)
    expected_loss, expected = parity.torch_gradients(models.load(folder), SMALL_ROWS)
    assert loss == pytest.approx(expected_loss, rel=parity.ROUNDING)
    parity.assert_tensors_agree(gradients, expected)


def test_dropout_and_packing_do_not_depend_on_ranks(overspill, on, run):
    folder = models.folder("gpt2", **dict.fromkeys(models.GPT2_DROPOUTS, 0.2))
    flags = {"dtype": "f32", "packing": True, "max_length": 128, "adam_epsilon": 1e-3}
    expected = run(overspill, folder, SMALL_ROWS, 3, **flags)
    assert_same_but_for_rounding(run(on(3), folder, SMALL_ROWS, 3, **flags), expected, folder)


@pytest.mark.parametrize(
    ("name", "changes", "flags"),
    [
        ("llama", TILED, {}),
        ("llama", TILED | {"tie_word_embeddings": False}, {"dtype": "f16"}),
        ("llama", TILED, {"optim": "adamw_8bit"}),
        ("llama", TILED, {"lora_rank": 2, "lora_dropout": 0.1}),
        ("llama", TILED, {"lora_rank": 4, "quantize": "int4"}),
        ("opt-350m", {"vocab_size": VOCABULARY}, {"dtype": "f32"}),
        ("bloom", {"vocab_size": VOCABULARY}, {}),
    ],
)
def test_budget_and_stage_change_no_bit(on, run, name, changes, flags):
    folder = models.folder(name, "bf16", **changes)
    rows = ROWS * 3
    expected = run(on(3), folder, rows, 36, memory=AMPLE, zero_stage=2, **flags)
    whole_step = run.report["chunk_tokens"]
    for stage in (1, 3):
        least = run(on(3), folder, rows, 36, zero_stage=stage, dry_run=True, **flags)
        ours = run(on(3), folder, rows, 36, zero_stage=stage, memory=least, **flags)
        assert run.report["chunk_tokens"] < whole_step / 3
        assert run.report["disk_written_bytes"] > 0
        assert_same_bits(ours, expected)


def test_ranks_with_unequal_threads_follow_one_plan(on, run, tiled):
    uneven = on(2, each='[ $RANK = 0 ] || set -- "$@" --threads 4')
    least = run(uneven, tiled, dry_run=True)
    assert_same_bits(run(uneven, tiled, memory=least + (2 << 20)), run(on(2), tiled))


def test_lora_matches_one_process(overspill, on, run, tiled):
    flags = {"dtype": "f32", "lora_rank": 2}
    expected = run(overspill, tiled, **flags)
    ours = run(on(3), tiled, zero_stage=3, **flags)
    assert [row["loss"] for row in ours.log] == pytest.approx(
        [row["loss"] for row in expected.log], rel=parity.ROUNDING
    )
    parity.assert_tensors_agree(ours.weights, expected.weights)


@pytest.mark.parametrize("stage", [2, 3])
def test_scores_between_steps(overspill, on, run, tiled, tmp_path, stage):
    held_out = models.write_rows(tmp_path / "held-out.jsonl", ROWS[:4])
    plain = run(on(3), tiled, dtype="f32", zero_stage=stage)
    scored = run(on(3), tiled, dtype="f32", zero_stage=stage, eval_data=held_out, eval_steps=1)
    assert parity.distance(scored.weights, plain.weights) == 0
    with torch.no_grad():
        expected, _ = parity.mean_loss(models.load(run.output), ROWS[:4])
    last = parity.read_log(run.output, "eval.jsonl")[-1]
    assert last["loss"] == pytest.approx(float(expected), rel=parity.ROUNDING)


@pytest.mark.quick
def test_saved_on_two_ranks_resumes_on_any(overspill, on, run, tiled, tmp_path):
    flags = {"dtype": "f32", "save_steps": 2, "per_device_train_batch_size": 2, "max_steps": 5}
    flags |= {"save_total_limit": 0}
    expected = run(on(2), tiled, zero_stage=3, **flags)
    output = run.output
    for command in (on(2), overspill, on(3)):
        os.rename(output / "checkpoint-4", tmp_path / f"newer{run.count}")
        parity.drop_export(output)
        ours = run(command, tiled, output=output, resume=True, **flags)
        assert f"Going on from {output}/checkpoint-2" in run.result.stderr
        assert_same_but_for_rounding(ours, expected, tiled)
        if command is not overspill and command.ranks == 2:
            assert_same_bits(ours, expected)
        else:
            assert "keeps the 4 rows" in run.result.stderr
    other_batch = flags | {"per_device_train_batch_size": 3}
    run(on(3), tiled, output=output, resume=True, status=1, **other_batch)
    assert "train_batch_size was 4 and is now 9" in run.result.stderr


@pytest.mark.memory
@pytest.mark.parametrize("stage", [2, 3])
def test_each_rank_holds_reads_and_sends_its_share(overspill, on, run, tmp_path, stage):
    folder = models.folder("large", "bf16")
    flags = {"max_steps": 2, "save_steps": 1, "zero_stage": stage}
    rows = models.rows([24] * 64, vocabulary=9001)
    run(overspill, folder, rows, 32, dry_run=True, **flags)
    whole = {name: state["bytes"] for name, state in run.report["state"].items()}
    least = run(overspill, folder, rows, 8, dry_run=True, ranks=4, **flags)
    timed = f'set -- time -f %M -o {tmp_path}/peak$RANK "$@"'
    run(on(4, each=timed), folder, rows, 32, memory=least, **flags)
    assert run.report["minimum_memory_bytes"] == least
    for rank in range(4):
        assert int((tmp_path / f"peak{rank}").read_text()) * 1024 <= least
    for name in ("trained weights", "master weights", "moments", "gradients"):
        assert run.report["state"][name]["bytes"] < 1.1 * whole[name] / 4
    assert run.report["chunk_tokens"] == 24  # so there are eight micro-batches
    allowed = {2: 4, 3: 6}[stage] * run.report["parameters"]
    assert 0.4 * allowed < run.report["last_step_sent_bytes"] <= allowed


@pytest.mark.memory
def test_the_budget_holds_the_shared_memory_of_many_ranks(on, run):
    wide = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 1}
    wide |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
    folder, rows = models.folder("llama", "bf16", **wide), models.rows([2] * 12)
    copying = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}  # as in a container
    flags = {"max_steps": 2, "zero_stage": 3, "env": copying}
    least = run(on(12), folder, rows, dry_run=True, **flags)
    run(on(12), folder, rows, memory=least, **flags)
    assert max(rank["peak_memory_bytes"] for rank in run.report["by_rank"]) <= least


def test_stage_3_reads_only_a_share_of_the_files(on, run):
    folder = models.folder("large", "bf16")
    run(
        on(4), folder, models.rows([8] * 4), 4, lora_rank=1, max_steps=2, zero_stage=3, memory=AMPLE
    )
    share = (folder / "model.safetensors").stat().st_size / 4
    reads = [rank["disk_read_bytes"] for rank in run.report["by_rank"]]
    # For the output folder's record, rank 0 also samples two blocks in three places of each tensor.
    reads[0] -= 2 * 4096 * 3 * len(parity.read_weights(folder))
    assert all(0.8 * share < each < 1.25 * share for each in reads)


def test_plan_picks_the_stage_by_the_budget(overspill, run):
    folder = models.folder("large", "bf16")
    least = run(overspill, folder, dry_run=True, ranks=4, memory=AMPLE)
    assert run.report["zero_stage"] == 2
    assert "this is one of 4" in run.result.stdout
    assert "network:  each step sends" in run.result.stdout
    run(overspill, folder, dry_run=True, ranks=4, memory=least, per_device_train_batch_size=1)
    assert run.report["zero_stage"] == 3


def test_config_picks_the_stage_and_counts_the_ranks(overspill, tiled, tmp_path):
    def plan(config, status=0, **flags):
        flags |= {"deepspeed": json.dumps(config), "dry_run": True, "ranks": 4}
        return overspill("train", tiled, status=status, **flags)

    assert "ZeRO stage 1" in plan({"zero_optimization": {"stage": 1}}).stdout
    assert "--zero-stage is 3" in plan({"zero_optimization": {"stage": 1}}, 2, zero_stage=3).stderr
    batch = {"train_batch_size": 6, "train_micro_batch_size_per_gpu": 3}
    assert "number of ranks (4)" in plan(batch, 1).stderr
    assert "gradient_allreduce_op would change" in plan({"gradient_allreduce_op": "sum"}, 1).stderr
