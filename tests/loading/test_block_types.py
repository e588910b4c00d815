"""The engine on GGUF's block types, mixed in one file: what test_gguf_models.py leaves out."""

import itertools

import gguf_models
import models
import parity
import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from placement import Job

ROWS = parity.mask_prompts(models.rows([40, 5, 19]))
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "moe_intermediate_size": 256}
SIZES |= {"num_hidden_layers": 2, "mlp_only_layers": [], "num_experts": 4, "num_experts_per_tok": 2}
# A bank's gates are the wider type in one layer, and its ups in the other.
GIVEN = {"blk.0.ffn_gate_exps": Type.F16, "blk.0.ffn_up_exps": Type.Q4_K}
GIVEN |= {"blk.1.ffn_gate_exps": Type.Q4_K, "blk.1.ffn_up_exps": Type.Q8_0}


def write_twins(place, given, others, **changes):
    """A file, and a folder of its values. Types that are not `given` take turns."""
    model, turns = models.build("qwen3_moe", **SIZES, **changes), itertools.cycle(others)

    def choose_type(name, _):
        return given[stem] if (stem := name.removesuffix(".weight")) in given else next(turns)

    file = gguf_models.write(model, place / "mixed.gguf", choose_type)
    model.save_pretrained(place / "values")
    return file, place / "values"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    others = [Type.Q6_K, Type.Q4_0, Type.Q3_K]
    return write_twins(tmp_path_factory.mktemp("mixed"), GIVEN, others, tie_word_embeddings=True)


def test_ranks_divide_the_blocks(overspill, on, mixed, tmp_path):
    (file, values), adapter = mixed, tmp_path / "adapter"
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=3, init_lora_weights=False, target_modules=["v_proj"], target_parameters=["gate_up_proj"]
    )
    model = peft.get_peft_model(models.load(values), config).eval()
    model.save_pretrained(adapter)
    flags = {"adapter": adapter, "zero_stage": 3}
    parity.assert_greedy(model, parity.generate(on(3), file, ROWS, tmp_path, 3, **flags), 3)
    loss, gradients = parity.torch_gradients(model, ROWS)
    our_loss, ours = parity.our_gradients(
        on(2), file, ROWS, tmp_path / "out", start=adapter, gradient_checkpointing=True, **flags
    )
    assert our_loss == pytest.approx(loss, rel=1e-5)
    parity.assert_tensors_agree(ours, {n.replace(".default", ""): g for n, g in gradients.items()})


def test_the_plan_names_the_types_and_computes_in_bf16(overspill, mixed, tmp_path):
    job = Job(overspill, tmp_path, "generate", mixed[0], ROWS)
    result = job.run(dry_run=True)
    assert "288 KiB in Q4_K" in result.stdout  # 2 banks of 4 experts of 256 blocks of 144 bytes
    assert job.report["dtype"] == "bf16"
    assert job.report["predicted_tokens_per_second"] > 0


def test_quantize_starts_from_the_values(overspill, tmp_path):
    """Each of these types is wide enough to be converted."""
    twins = write_twins(tmp_path, {"output": Type.F16}, [Type.Q8_0, Type.F16, Type.Q6_K])
    ours, theirs = (parity.evaluate(overspill, m, ROWS, tmp_path, quantize="int4") for m in twins)
    assert ours == theirs != parity.evaluate(overspill, twins[0], ROWS, tmp_path)


def test_a_draft_changes_no_token(paced, mixed, tmp_path):
    file, values = mixed
    for draft in ("self", file):
        job = Job(paced, tmp_path, "generate", file, ROWS, dtype="f32", temperature=0)
        parity.assert_greedy(models.load(values), job.run(draft=draft).rows, 6)
        assert job.report["right_guesses"] > 0


def test_what_needs_the_original_says_so_at_once(overspill, mixed, tmp_path):
    output, data = tmp_path / "out", models.write_rows(tmp_path / "rows.jsonl", ROWS)
    said = overspill("train", mixed[0], data=data, output_dir=output, status=1).stderr
    assert "add --lora-rank, or fine-tune the original safetensors model" in said
    parity.train(overspill, mixed[0], ROWS, tmp_path / "adapter", lora_rank=2, max_steps=1)
    flags = {"adapter": tmp_path / "adapter", "output_dir": output}
    assert "convert_lora_to_gguf.py" in overspill("merge", mixed[0], status=1, **flags).stderr
    assert not output.exists()
