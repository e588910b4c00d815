"""LoRA against PEFT: each loads the other's adapters, and both find the same gradients."""

import json

import models
import parity
import peft
import pytest
from adapters import peft_adapter

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

ROWS = parity.mask_prompts(models.rows([70, 5, 33]))
CASES = [
    *((name, {"target_modules": "all-linear"}) for name in [*models.FAMILIES, "opt-350m"]),
    ("llama", {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {"[qk]_proj": 3}}),
    ("llama", {}),
    ("llama", {"target_modules": r".*\.1\.(mlp\.up|self_attn\.k)_proj", "use_rslora": True}),
    ("gpt2", {"target_modules": ["c_proj"], "exclude_modules": ["h.0.mlp.c_proj"]}),
]


@pytest.mark.quick
@pytest.mark.parametrize(("name", "settings"), CASES)
def test_we_run_and_train_pefts_adapter(overspill, tmp_path, name, settings):
    folder, adapter = models.folder(name), tmp_path / "adapter"
    model = peft_adapter(name, adapter, **settings)
    parity.assert_greedy(
        model, parity.generate(overspill, folder, ROWS, tmp_path, 6, adapter=adapter), 6
    )

    loss, gradients = parity.torch_gradients(model, ROWS)
    our_loss, ours = parity.our_gradients(
        overspill, folder, ROWS, tmp_path / "out", start=adapter, adapter=adapter
    )
    assert our_loss == pytest.approx(loss, rel=1e-5)
    parity.assert_tensors_agree(ours, {n.replace(".default", ""): g for n, g in gradients.items()})


@pytest.mark.parametrize(
    ("name", "flag", "targets"),
    [
        *((name, None, "all-linear") for name in ("llama", "gpt2", "bloom", "opt-350m")),
        ("phi3", "all-linear", "all-linear"),
        ("qwen2", "k_proj,down_proj", ["k_proj", "down_proj"]),
        ("qwen3", r".*\.0\.mlp\..*_proj", r".*\.0\.mlp\..*_proj"),
    ],
)
def test_peft_loads_our_adapter(overspill, tmp_path, name, flag, targets):
    folder, adapter = models.folder(name), tmp_path / "adapter"
    flags = {"lora_rank": 3, "lora_alpha": 6} | ({"lora_target_modules": flag} if flag else {})
    log = parity.train(overspill, folder, ROWS, adapter, learning_rate=0.01, max_steps=4, **flags)
    base_loss = parity.mean_loss(models.load(folder), ROWS)[0].item()
    assert log[0]["loss"] == pytest.approx(base_loss, rel=1e-5)

    fresh = peft.get_peft_model(models.load(folder), peft.LoraConfig(r=3, target_modules=targets))
    expected = peft.get_peft_model_state_dict(fresh)
    stored = parity.read_weights(adapter)
    assert {n: t.shape for n, t in stored.items()} == {n: t.shape for n, t in expected.items()}

    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    loss = parity.mean_loss(model, ROWS)[0].item()
    assert loss < base_loss - 0.01
    ours = parity.evaluate(overspill, folder, ROWS, tmp_path, adapter=adapter)
    assert ours["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
def test_absent_targets_are_pefts_default(overspill, tmp_path, name):
    model = peft_adapter(name, tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"r": 5, "lora_alpha": 7}')
    ours = parity.evaluate(overspill, models.folder(name), ROWS, tmp_path, adapter=tmp_path)
    assert ours["loss"] == pytest.approx(parity.mean_loss(model, ROWS)[0].item(), rel=1e-5)


def test_dropout_changes_the_loss_and_has_its_gradient(overspill, tmp_path):
    folder, adapter = models.folder("llama"), tmp_path / "adapter"
    model = peft_adapter("llama", adapter, target_modules="all-linear", lora_dropout=0.3)
    dropped = parity.first_loss(overspill, folder, ROWS, tmp_path / "first", adapter=adapter)
    assert dropped != pytest.approx(parity.mean_loss(model, ROWS)[0].item(), rel=1e-4)
    file = adapter / "adapter_model.safetensors"
    parity.assert_gradient_is_slope(overspill, folder, ROWS, tmp_path, file, adapter=adapter)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
def test_merge_gives_pefts_weights(overspill, tmp_path, name):
    model = peft_adapter(name, tmp_path / "adapter", target_modules="all-linear")
    overspill("merge", models.folder(name), adapter=tmp_path / "adapter", output_dir=tmp_path / "m")
    ours, theirs = models.load(tmp_path / "m"), model.merge_and_unload()
    parity.assert_tensors_agree(dict(ours.named_parameters()), dict(theirs.named_parameters()))


def test_merge_needs_an_adapter_and_spares_its_inputs(overspill, tmp_path):
    folder, adapter = models.copy(models.folder("llama"), tmp_path / "model"), tmp_path / "adapter"
    peft_adapter("llama", adapter)
    assert "--adapter" in overspill("merge", folder, output_dir=tmp_path / "m", status=2).stderr
    for source in (folder, adapter):
        before = {path: path.read_bytes() for path in source.iterdir()}
        assert overspill(
            "merge", folder, adapter=adapter, output_dir=source, status=None
        ).returncode
        assert {path: path.read_bytes() for path in source.iterdir()} == before


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "use_dora is true"),
        ({"modules_to_save": ["lm_head"]}, "no tensor base_model.model.lm_head.weight"),
        ({"modules_to_save": "lm_head"}, "list of names"),
        ({"target_modules": ["q_proj"]}, "layers.0.self_attn.v_proj.lora_A.weight"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"velora_config": {}}, "velora_config"),
        ({"bias": "all"}, 'bias is "all"'),
        ({"rank_pattern": {"q_proj": 2.5}}, "rank_pattern"),
        ({"alpha_pattern": {"(q": 2}}, "alpha_pattern"),
        ({"target_parameters": ["k_proj.weight"]}, "k_proj.weight cannot be among"),
        ({"target_parameters": ["down_proj"], "lora_dropout": 0.1}, "lora_dropout is 0.1"),
        ({"layers_to_transform": 0}, "layers_to_transform is 0"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"a_future_variant": {"strength": 1}}, "a_future_variant"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"target_modules": "(q"}, "not a regular expression"),
        ({"target_modules": [3]}, "list of names"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "k_proj"),
        ({"target_modules": ["q_proj", "v_proj", "lm_head"]}, "lm_head"),
        ({"r": 4}, "lora_A"),
    ],
)
def test_adapter_that_we_cannot_follow_is_refused(overspill, tmp_path, changes, words):
    peft_adapter("llama", tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    result = overspill("eval", models.folder("llama"), data=data, adapter=tmp_path, status=1)
    assert words in result.stderr


def test_targets_that_match_nothing_are_refused(overspill, tmp_path):
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    flags = {"lora_rank": 2, "lora_target_modules": "q_proj", "output_dir": tmp_path / "out"}
    result = overspill("train", models.folder("gpt2"), data=data, status=None, **flags)
    assert result.returncode in (1, 2)
    assert "target" in result.stderr


def test_a_tied_head_is_no_target(overspill):
    flags = {"lora_rank": 2, "lora_target_modules": "q_proj,lm_head", "dry_run": True}
    assert "lm_head" in overspill("train", models.folder("qwen3"), status=1, **flags).stderr


def test_a_rank_that_could_not_be_loaded_again_is_refused(overspill):
    result = overspill("train", models.folder("llama"), dry_run=True, lora_rank=4097, status=2)
    assert "at most 4096" in result.stderr


def test_flags_that_an_adapter_overrules_are_named(overspill, tmp_path):
    peft_adapter("llama", tmp_path)
    flags = {"adapter": tmp_path, "lora_rank": 5, "lora_alpha": 64, "dry_run": True}
    assert "its own alpha" in overspill("train", models.folder("llama"), **flags).stderr
