"""Checkpoints and adapters' folders as models, against the export of the same step."""

import json
import shutil

import gguf_models
import mock_hub
import models
import parity
import peft
import pytest
import scaled
import serving
import torch
import xxhash
from command import errors_in
from runs import ROWS, Run
from safetensors.torch import load_file

LORA = {"lora_rank": 3, "lora_alpha": 5, "learning_rate": 0.01}
EXPERTS = LORA | {"lora_target_parameters": "gate_up_proj,down_proj"}
PROMPTS = models.rows([7, 19], seed=3)


def trained(command, scratch, base, name="", **flags):
    """A checkpoint of step 2, and the export of a run that ended there."""
    flags = {"folder": base, "lr_scheduler_type": "constant"} | flags
    longer, shorter = (Run(command, scratch, name + which, **flags) for which in ("on", "ended"))
    longer(max_steps=3, save_steps=2)
    shorter(max_steps=2)
    return longer.output / "checkpoint-2", shorter.output


def bits(command, scratch, model, **flags):
    """In the type that the model asks for."""
    data = models.write_rows(scratch / "prompts.jsonl", PROMPTS)
    flags |= {"max_new_tokens": 4, "ignore_eos": True}
    return command("generate", model, "--input", data, **flags).rows


def refusal(command, scratch, model, status=1, **flags):
    data = models.write_rows(scratch / "rows.jsonl", ROWS)
    return errors_in(command("eval", model, data=data, status=status, **flags).stderr)[0]


def contents(folder, skipped=("overspill_record.json", "README.md")):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in skipped]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def rewrite_state(checkpoint, change):
    state, sums = checkpoint / "state.json", checkpoint / "checksums.xxh128"
    earlier = xxhash.xxh3_128_hexdigest(state.read_bytes())
    state.write_text(json.dumps(change(json.loads(state.read_text()))))
    sums.write_text(
        sums.read_text().replace(earlier, xxhash.xxh3_128_hexdigest(state.read_bytes()))
    )


def as_first_released(checkpoint):
    keys = ["format", "steps", "updates", "skipped_in_a_row", "loss_scale", "hysteresis_left"]
    keys += ["clean_steps", "data", "frozen_weights", "began_at", "rank_batch_size", "recipe"]
    rewrite_state(checkpoint, lambda state: {key: state[key] for key in keys})


def with_other_weights(base, target):
    """The same config, and one matrix that has been trained far."""
    name = "model.layers.1.mlp.up_proj.weight"
    models.edit_tensors(
        models.copy(base, target) / "model.safetensors", lambda all: all | {name: all[name] + 0.02}
    )
    return target


WHOLE = {
    "bf16": (lambda: models.folder("llama", "bf16"), {}),
    "f32": (lambda: models.folder("gpt2"), {}),
    "saved-in-f16": (lambda: models.folder("qwen3"), {"save_dtype": "f16"}),
    "mixture": (lambda: models.folder("deepseek_v3", "bf16", "sharded"), {}),
    "hybrid": (lambda: models.folder("qwen4_moe_text", "bf16"), {}),
    "mxfp4": (lambda: scaled.mxfp4("bf16")[0], {}),
    "multimodal": (models.multimodal_folder, {"save_dtype": "bf16"}),
}


@pytest.mark.parametrize("name", [pytest.param("bf16", marks=pytest.mark.quick), *list(WHOLE)[1:]])
def test_a_whole_model(overspill, tmp_path, name):
    base, flags = WHOLE[name]
    checkpoint, export = trained(overspill, tmp_path, base(), **flags)
    before = contents(checkpoint)
    for more in ({}, {"dtype": "f32"}, {"quantize": "int8"})[: 3 if name == "bf16" else 1]:
        expected = bits(overspill, tmp_path, export, **more)
        assert bits(overspill, tmp_path, checkpoint, **more) == expected
    assert expected != bits(overspill, tmp_path, base(), **more)
    overspill("merge", checkpoint, output_dir=tmp_path / "merged")
    merged = contents(tmp_path / "merged")
    assert merged.items() <= contents(export).items()
    assert any(path.suffix == ".safetensors" for path in merged)
    assert contents(checkpoint) == before


def test_a_merge_in_f32_has_the_master_weights(overspill, tmp_path):
    checkpoint, _ = trained(overspill, tmp_path, models.folder("llama", "bf16"))
    overspill("merge", checkpoint, output_dir=tmp_path / "merged", save_dtype="f32")
    masters = load_file(checkpoint / "master.safetensors")
    torch.testing.assert_close(parity.read_weights(tmp_path / "merged"), masters, rtol=0, atol=0)


ADAPTED = {
    "plain": (lambda: models.folder("gpt2"), LORA | {"lora_target_modules": "c_attn"}),
    "saved-in-bf16": (lambda: models.folder("llama"), LORA | {"save_dtype": "bf16"}),
    "quantized": (lambda: models.folder("llama", "bf16"), LORA | {"quantize": "int4"}),
    "experts": (lambda: scaled.mxfp4()[0], EXPERTS),
    "gguf": (lambda: gguf_models.pair("llama")[1], LORA),
    "gguf-latent": (
        lambda: gguf_models.pair("deepseek_v3")[1],
        EXPERTS | {"lora_target_modules": "all-linear"},
    ),
}


@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapter(overspill, tmp_path, name):
    base, flags = ADAPTED[name][0](), ADAPTED[name][1]
    checkpoint, export = trained(overspill, tmp_path, base, **flags)
    more = {"quantize": "int4"} if name == "quantized" else {}
    expected = bits(overspill, tmp_path, base, adapter=export, **more)
    assert expected != bits(overspill, tmp_path, base, **more)
    assert bits(overspill, tmp_path, base, adapter=checkpoint, **more) == expected
    assert bits(overspill, tmp_path, checkpoint, **more) == expected
    assert bits(overspill, tmp_path, export, **more) == expected
    if name == "gguf":  # whose rows are in another order than the original's
        assert "as its base" in refusal(
            overspill, tmp_path, checkpoint, base_model=gguf_models.pair("llama")[0]
        )
    if base.is_file():
        return
    overspill("merge", base, adapter=export, output_dir=tmp_path / "expected")
    overspill("merge", checkpoint, output_dir=tmp_path / "merged")
    assert contents(tmp_path / "merged") == contents(tmp_path / "expected")


@pytest.mark.parametrize("flags", [{}, EXPERTS], ids=["whole", "lora"])
def test_saved_and_run_on_ranks(overspill, on, tmp_path, flags):
    base = models.folder("granitemoe", "bf16")
    checkpoint, export = trained(on(2), tmp_path, base, zero_stage=3, **flags)
    assert bits(overspill, tmp_path, checkpoint) == bits(overspill, tmp_path, export)
    if not flags:
        together = [bits(on(2), tmp_path, m, tensor_parallel=True) for m in (checkpoint, export)]
        assert together[0] == together[1]


@pytest.mark.memory
def test_the_smallest_budget_holds_with_nothing_copied(overspill, tmp_path):
    base = models.folder("large", "bf16")
    run = Run(overspill, tmp_path, folder=base, rows=ROWS[:1], max_steps=2, save_steps=1)
    run(optim="adamw_8bit")
    checkpoint, report = run.output / "checkpoint-1", tmp_path / "report.json"
    (checkpoint / "optimizer.safetensors").unlink()  # which a model does not need
    flags = {"data": run.flags["data"], "threads": 1, "report": report}
    overspill("eval", checkpoint, dry_run=True, **flags)
    budget = json.loads(report.read_text())["minimum_memory_bytes"]
    result = overspill("eval", checkpoint, memory=budget, **flags)
    assert result.peak_bytes <= budget < (checkpoint / "master.safetensors").stat().st_size
    assert json.loads(report.read_text())["disk_written_bytes"] < 1 << 20
    assert result.rows == overspill("eval", checkpoint, **flags).rows


# ---- The base


@pytest.mark.parametrize("flags", [{}, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("released", [False, True], ids=["new", "first-released"])
def test_only_the_right_base_is_taken(overspill, tmp_path, flags, released):
    base = models.copy(models.folder("llama", "bf16"), tmp_path / "base")
    checkpoint, export = trained(overspill, tmp_path, base, **flags)
    expected = bits(overspill, tmp_path, export)
    if released:
        as_first_released(checkpoint)
    base = base.rename(tmp_path / "moved")
    assert "--base-model" in refusal(overspill, tmp_path, checkpoint, 2 if released else 1)
    assert bits(overspill, tmp_path, checkpoint, base_model=base) == expected

    other = with_other_weights(base, tmp_path / "other")
    assert "another model's weights" in refusal(overspill, tmp_path, checkpoint, base_model=other)
    assert "as its base" in refusal(
        overspill, tmp_path, checkpoint, base_model=models.folder("qwen3")
    )
    if flags:
        assert bits(overspill, tmp_path, base, adapter=checkpoint) == expected
        assert "another model's weights" in refusal(overspill, tmp_path, other, adapter=checkpoint)
    else:
        assert "name it as MODEL" in refusal(overspill, tmp_path, base, 2, adapter=checkpoint)
    if not released:
        edited = models.copy(base, tmp_path / "edited", rms_norm_eps=0.1)
        assert "rms_norm_eps" in refusal(overspill, tmp_path, checkpoint, base_model=edited)


def test_the_base_on_the_hub_is_that_of_the_same_commit(overspill, tmp_path):
    base = models.folder("llama")
    hub = mock_hub.Hub({path.name: path.read_bytes() for path in base.iterdir()})
    try:
        env = {"env": hub.environment(tmp_path)}
        checkpoint, export = trained(overspill, tmp_path, "owner/tiny", **LORA, **env)
        expected = bits(overspill, tmp_path, base, adapter=export)
        hub.commit, hub.requests = "b" * 40, []
        hub.files = {path.name: path.read_bytes() for path in export.glob("adapter_*")}
        assert bits(overspill, tmp_path, checkpoint, **env) == expected
        assert not hub.requests
        # The repository now holds only an adapter, which names a base too.
        config = json.loads(hub.files["adapter_config.json"]) | {"revision": "a" * 40}
        hub.files["adapter_config.json"] = json.dumps(config).encode()
        assert bits(overspill, tmp_path, "owner/tiny", **env) == expected
    finally:
        hub.close()


def test_pefts_folder_finds_its_base(overspill, tmp_path):
    base, adapter = models.copy(models.folder("llama"), tmp_path / "base"), tmp_path / "runs/one"
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "up_proj"])
    model = peft.get_peft_model(models.load(base), config).eval()
    model.save_pretrained(adapter)
    parity.assert_greedy(model, parity.generate(overspill, adapter, PROMPTS, tmp_path, 3), 3)
    expected = bits(overspill, tmp_path, adapter)

    models.edit_json(adapter / "adapter_config.json", base_model_name_or_path="base")
    assert bits(overspill, tmp_path, adapter) == expected  # from another working directory
    models.edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    assert "--base-model" in refusal(overspill, tmp_path, adapter, 2)
    assert bits(overspill, tmp_path, adapter, base_model=base) == expected
    assert "is neither" in refusal(overspill, tmp_path, base, 2, base_model=adapter)
    models.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter))
    assert "an adapter too" in refusal(overspill, tmp_path, adapter)


def test_a_run_that_began_with_an_adapter(overspill, tmp_path):
    base, first = models.folder("llama"), tmp_path / "first"
    config = peft.LoraConfig(
        r=2, use_rslora=True, target_modules=["v_proj"], modules_to_save=["lm_head"]
    )
    peft.get_peft_model(models.load(base), config).save_pretrained(first)
    checkpoint, export = trained(overspill, tmp_path, base, adapter=first)
    expected = bits(overspill, tmp_path, export)
    assert bits(overspill, tmp_path, checkpoint) == expected
    first = first.rename(tmp_path / "moved")
    assert "which is gone" in refusal(overspill, tmp_path, checkpoint)
    assert bits(overspill, tmp_path, checkpoint, adapter=first) == expected
    as_first_released(checkpoint)
    assert "--adapter" in refusal(overspill, tmp_path, checkpoint, 2, base_model=base)
    assert bits(overspill, tmp_path, checkpoint, base_model=base, adapter=first) == expected


def test_a_run_that_began_with_a_checkpoint(overspill, tmp_path):
    lower, lower_export = trained(overspill, tmp_path, models.folder("llama", "bf16"), "lower-")
    upper, upper_export = trained(overspill, tmp_path, lower, "upper-", **LORA)
    _, export = trained(overspill, tmp_path, lower_export, **LORA)
    expected = bits(overspill, tmp_path, export)
    assert bits(overspill, tmp_path, upper) == bits(overspill, tmp_path, upper_export) == expected
    assert bits(overspill, tmp_path, lower, adapter=upper, draft="self") == expected
    rewrite_state(lower, lambda state: state | {"base_model": str(lower)})
    assert "lie on one another" in refusal(overspill, tmp_path, upper)


# ---- Text, and the other ways in


def test_the_runs_tokenizer_and_end_tokens_come_along(overspill, tmp_path):
    words = serving.talker(tmp_path / "words")
    base = models.folder("llama", "bf16", vocab_size=264)
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    checkpoint, export = trained(
        overspill, tmp_path, base, rows=[{"messages": turns}], tokenizer=words
    )
    overspill("merge", checkpoint, output_dir=tmp_path / "merged")
    assert contents(tmp_path / "merged").items() <= contents(export).items()
    assert (tmp_path / "merged/generation_config.json").read_text() != (
        base / "generation_config.json"
    ).read_text()
    flags = {"max_new_tokens": 6, "temperature": 0}
    expected = overspill("generate", export, prompt="a", **flags).stdout
    assert overspill("generate", checkpoint, prompt="a", **flags).stdout == expected
    chats = [overspill("chat", model, input="a\n", **flags) for model in (checkpoint, export)]
    assert chats[0].stdout == chats[1].stdout
    replies = []
    for model in (checkpoint, export):
        with serving.Server(overspill, model) as server:
            replies.append(
                server.chat(turns[:1], max_tokens=6, temperature=0, logprobs=True).choices
            )
    assert replies[0] == replies[1]


def test_a_checkpoint_of_the_library(overspill, open_engine, tmp_path):
    engine = open_engine(models.folder("llama", "bf16"), learning_rate=0.01)
    engine.resize_token_embeddings(models.VOCABULARY + 5)
    engine.train_batch(ROWS)
    checkpoint = tmp_path / "state"
    engine.save_checkpoint(checkpoint)
    engine.save_pretrained(tmp_path / "export")
    again = open_engine(checkpoint)
    assert again.evaluate(ROWS) == open_engine(tmp_path / "export").evaluate(ROWS)
    with pytest.raises(ValueError, match="only read"):
        again.save_checkpoint(checkpoint)


def test_a_checkpoint_is_only_read_and_only_if_whole(overspill, tmp_path):
    base = models.folder("llama")
    checkpoint, _ = trained(overspill, tmp_path, base, **LORA)
    before, data = contents(checkpoint.parent), tmp_path / "on.jsonl"
    (tmp_path / "link").hardlink_to(checkpoint / "state.json")
    forced = {"overwrite_output_dir": True}
    for command, model, flags in [
        ("merge", checkpoint, {"output_dir": checkpoint} | forced),
        ("merge", base, {"adapter": checkpoint, "output_dir": checkpoint / "merged"}),
        ("train", checkpoint, {"data": data, "output_dir": checkpoint}),
        ("train", checkpoint, {"data": data, "output_dir": checkpoint.parent} | forced),
        ("eval", checkpoint, {"data": data, "output": checkpoint / "scores.jsonl"}),
        ("eval", base, {"adapter": checkpoint, "data": data, "report": tmp_path / "link"}),
    ]:
        assert "only read" in overspill(command, model, status=2, **flags).stderr
    assert contents(checkpoint.parent) == before

    for name in ("master.safetensors", "state.json"):
        damaged = shutil.copytree(checkpoint, tmp_path / name)
        data = bytearray((damaged / name).read_bytes())
        data[-3] ^= 1
        (damaged / name).write_bytes(data)
        assert f"{name} is damaged" in refusal(overspill, tmp_path, damaged)
    rewrite_state(checkpoint, lambda state: state | {"format": 2})
    assert "its format is 2" in refusal(overspill, tmp_path, checkpoint)
