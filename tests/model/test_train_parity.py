"""Gradients against PyTorch, and whole runs against transformers' Trainer."""

import chats
import models
import parity
import pytest
import recipes
import torch
import transformers

# Every id occurs, the padding id among them, and the rows pass every model's window.
ROWS = [
    *parity.mask_prompts(models.rows([150, 2, 33, 65, 9])),
    {"input_ids": list(range(models.VOCABULARY))},
]


@pytest.mark.quick
@pytest.mark.parametrize("name", models.SMALL)
def test_every_gradient(overspill, tmp_path, name):
    folder = models.folder(name)
    loss, gradients = parity.torch_gradients(models.load(folder), ROWS)
    our_loss, ours = parity.our_gradients(overspill, folder, ROWS, tmp_path / "out")
    assert our_loss == pytest.approx(loss, rel=1e-5)
    parity.assert_tensors_agree(ours, gradients)


@pytest.mark.parametrize("name", [*models.FAMILIES, "opt-350m"])
def test_bf16_gradients_are_as_close_to_f32_as_autocasts(overspill, tmp_path, name):
    folder = models.folder(name)
    _, exact = parity.torch_gradients(models.load(folder), ROWS)
    _, theirs = parity.torch_gradients(models.load(folder), ROWS, torch.bfloat16)
    _, ours = parity.our_gradients(overspill, folder, ROWS, tmp_path / "out", dtype="bf16")
    assert parity.distance(ours, exact) <= 2 * parity.distance(theirs, exact)


def assert_same_run(overspill, folder, rows, scratch, **recipe):
    theirs = recipes.run_trainer(folder, rows, scratch, **recipe)
    ours = parity.train(overspill, folder, rows, scratch / "out", **recipe)
    for key in ("step", "loss", "grad_norm", "learning_rate"):
        expected = pytest.approx([entry[key] for entry in theirs.log], rel=parity.ROUNDING)
        assert [entry[key] for entry in ours] == expected, key
    parity.assert_tensors_agree(recipes.weights_of(models.load(scratch / "out")), theirs.weights)
    return ours


@pytest.mark.parametrize("name", [*models.ALL_FAMILIES, "opt-350m"])
def test_five_steps_match_trainer(overspill, tmp_path, name):
    # Steps of 6, 6 and 3 rows, and into a second epoch.
    rows = parity.mask_prompts(models.rows([3 + 7 * i % 41 for i in range(15)]))
    log = assert_same_run(
        overspill,
        models.folder(name),
        rows,
        tmp_path,
        max_steps=5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        learning_rate=3e-3,
        warmup_steps=1,
        weight_decay=0.5,
        max_grad_norm=0.5,
        adam_epsilon=1e-6,  # or Adam would blow the noise in zero gradients up to whole steps
    )
    assert min(step["grad_norm"] for step in log) > 0.5


def test_defaults_are_trainers(overspill, tmp_path):
    log = assert_same_run(overspill, models.folder("llama"), models.rows([20] * 11), tmp_path)
    assert [step["tokens"] for step in log] == [8 * 19, 3 * 19] * 3


def test_updates_below_a_bf16_step_accumulate(overspill, tmp_path):
    folder = models.folder("llama", "bf16")
    # Near the typical weight of 0.15, bf16 has steps of 1e-3: a hundred of these updates.
    recipe = {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "max_steps": 20}
    exact = recipes.run_trainer(folder, ROWS[2:3], tmp_path, **recipe).weights
    parity.train(overspill, folder, ROWS[2:3], tmp_path / "out", dtype="bf16", **recipe)
    travelled = parity.distance(parity.read_weights(folder), exact)
    # Rounding each update away would leave us most of that distance behind.
    assert parity.distance(parity.read_weights(tmp_path / "out"), exact) < travelled / 4


@pytest.mark.parametrize(("stored", "layout"), [("bf16", "sharded"), ("f16", "bin")])
def test_export_keeps_the_type_and_loads_in_transformers(overspill, tmp_path, stored, layout):
    folder = models.folder("qwen3", stored, layout)
    data = models.write_rows(tmp_path / "rows.jsonl", ROWS)
    overspill("train", folder, data=data, output_dir=tmp_path / "out", learning_rate=3e-3)
    tuned, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert tuned.dtype == models.DTYPES[stored]
    assert "lm_head.weight" not in parity.read_weights(tmp_path / "out")
    assert parity.mean_loss(tuned, ROWS)[0] < parity.mean_loss(models.load(folder), ROWS)[0] - 0.1


def test_export_of_a_linked_snapshot_has_its_own_tokenizer_and_template(overspill, tmp_path):
    blobs = models.copy(models.folder("llama", vocab_size=600), tmp_path / "blobs")
    tokenizer = chats.write_tokenizer(blobs, chats.TEMPLATES["qwen2_5"])
    snapshot, out = tmp_path / "snapshot", tmp_path / "out"
    snapshot.mkdir()
    for file in blobs.iterdir():
        file.chmod(0o444)
        (snapshot / file.name).symlink_to(file)
    parity.train(overspill, snapshot, ROWS, out, max_steps=1)
    assert not any(file.is_symlink() for file in out.iterdir())
    exported, chat = transformers.AutoTokenizer.from_pretrained(out), [chats.says("user", "Fog?")]
    assert exported.apply_chat_template(chat) == tokenizer.apply_chat_template(chat)


DROPOUTS = [
    *(("gpt2", key) for key in models.GPT2_DROPOUTS),
    ("mistral", "attention_dropout"),
    ("phi3", "resid_pdrop"),
    ("opt-350m", "dropout"),
    ("bloom", "hidden_dropout"),
]


@pytest.mark.parametrize(("name", "key"), DROPOUTS)
@torch.no_grad()
def test_dropout_costs_what_it_costs_in_pytorch(overspill, tmp_path, name, key):
    folder = models.copy(models.folder(name), tmp_path / "model", **{key: 0.3})
    model = models.load(folder)
    ids = torch.tensor([row["input_ids"] for row in models.rows([32] * 256)])
    # The model's own first choices are the targets that dropout harms most.
    labels = model(ids).logits.argmax(-1).roll(1, dims=1)
    rows = [
        {"input_ids": i, "labels": j} for i, j in zip(ids.tolist(), labels.tolist(), strict=True)
    ]
    plain = model(ids, labels=labels).loss.item()
    torch.manual_seed(0)
    dropped = model.train()(ids, labels=labels).loss.item()

    assert parity.evaluate(overspill, folder, rows, tmp_path)["loss"] == pytest.approx(plain, 1e-5)
    ours = parity.first_loss(overspill, folder, rows, tmp_path / "out")
    assert ours - plain == pytest.approx(dropped - plain, rel=0.1)


def test_dropout_follows_the_seed(overspill, tmp_path):
    folder = models.copy(models.folder("gpt2"), tmp_path / "model", models.GPT2_DROPOUTS)
    first, again, other = (
        parity.first_loss(overspill, folder, ROWS, tmp_path / f"out{run}", seed=seed)
        for run, seed in enumerate([1, 1, 2])
    )
    assert first == again != other


@pytest.mark.parametrize(("name", "key"), DROPOUTS)
def test_gradient_under_dropout_is_the_slope_of_the_loss(overspill, tmp_path, name, key):
    folder = models.copy(models.folder(name), tmp_path / "model", **{key: 0.3})
    parity.assert_gradient_is_slope(overspill, folder, ROWS, tmp_path, folder / "model.safetensors")
