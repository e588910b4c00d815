"""What train, merge and save_pretrained may replace, finished runs, and exports that fail."""

import json
import re
import resource
import shutil
import signal

import chats
import models
import parity
import peft
import pytest
import torch
import transformers
import xxhash
from adapters import peft_adapter
from command import errors_in, read_until
from runs import ROWS, Run

import overspill as osp

RECORD = "overspill_record.json"


def contents(folder):
    return {
        str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns)
        for path in folder.rglob("*")
        if path.is_file()
    }


def assert_refused(command, folder, words, status=1, **flags):
    """Before any step, and with nothing changed."""
    before = contents(folder)
    said = command(status=status, **flags).stderr
    assert words in errors_in(said)[0]
    assert "step 1/" not in said
    assert contents(folder) == before


@pytest.fixture
def run(overspill, tmp_path):
    folder = models.copy(models.folder("llama"), tmp_path / "model")
    run = Run(overspill, tmp_path, folder=folder, max_steps=4)
    run.output.mkdir()
    run.model = folder
    return run


def twin_weights(run):
    twin = run.output.with_name("twin")
    run(output_dir=twin)
    return parity.read_weights(twin)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


# ---- Inputs


@pytest.mark.parametrize(
    ("flag", "name"),
    [("eval_data", "eval.jsonl"), ("data", "log.jsonl"), ("data", "checkpoint-2/a/b/rows.jsonl")],
)
def test_rows_are_never_written_to(run, tmp_path, flag, name):
    inside = run.output / name
    inside.parent.mkdir(parents=True, exist_ok=True)
    models.write_rows(inside, ROWS)
    (tmp_path / "soft.jsonl").symlink_to(inside)
    (tmp_path / "hard.jsonl").hardlink_to(inside)
    (tmp_path / "alias").symlink_to(run.output)
    for spelling in ("soft.jsonl", "hard.jsonl", f"alias/../alias/./{name}"):
        flags = {flag: f"{tmp_path}/{spelling}", "overwrite_output_dir": True}
        assert_refused(run, tmp_path, str(inside), status=2, **flags)


def test_the_other_inputs_are_never_written_to(run, tmp_path):
    def refused(name, **flags):
        assert_refused(run, tmp_path, name, status=2, overwrite_output_dir=True, **flags)
        shutil.rmtree(run.output)
        run.output.mkdir()

    (run.output / "config.json").write_text("{}")
    refused("out/config.json", deepspeed=run.output / "config.json")
    models.byte_tokenizer().save(str(run.output / "tokenizer.json"))
    refused("the tokenizer's", tokenizer=run.output)
    peft_adapter("llama", run.output)
    refused("the adapter's", adapter=run.output)
    run.arguments = ("train", shutil.copytree(run.model, run.output / "checkpoint-9"))
    refused("out/checkpoint-9/")
    run.arguments = ("train", run.model)
    (run.model / "model.safetensors").rename(run.output / "model.safetensors")
    (run.model / "model.safetensors").symlink_to(run.output / "model.safetensors")
    refused("out/model.safetensors")


# ---- Other files


@pytest.mark.parametrize(
    "name",
    [
        "vocab.json",
        "config.json",
        "model-00001-of-00002.safetensors",
        "additional_chat_templates/tool_use.jinja",
        "log.jsonl",
        "eval.jsonl",
        "loss.svg",
        "checkpoint-2.partial/notes",
        ".export/notes",
        RECORD,
    ],
)
def test_a_file_of_the_users_is_replaced_only_on_request(run, name):
    mine = run.output / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine\n")
    run.flags["eval_data"] = run.flags["data"]
    for flags in ({}, {"resume": True}):
        assert_refused(run, run.output, str(mine), **flags)
    run(overwrite_output_dir=True)
    assert not mine.exists() or mine.read_text() != "mine\n"
    assert len(run.log()) == 4


def test_files_that_are_not_in_the_way_stay(run):
    (run.output / "additional_chat_templates").mkdir()
    for name in ("train.jsonl", "eval.jsonl", "README.md", "additional_chat_templates/rag.jinja"):
        models.write_rows(run.output / name, ROWS)
    before = contents(run.output)
    run(data=run.output / "train.jsonl", save_steps=1)
    (run.output / "checkpoint-3/notes").write_text("mine")
    run.again(save_steps=1)
    run(overwrite_output_dir=True, seed=1)
    assert before.items() <= contents(run.output).items()
    assert run.checkpoints() == ["checkpoint-4"]


def test_a_checkpoint_with_a_file_of_the_users_is_not_pruned(run):
    run(save_steps=1, save_total_limit=0)
    for step in (2, 3):
        shutil.rmtree(run.output / f"checkpoint-{step}")
    (run.output / "checkpoint-1/notes").write_text("mine")
    run.again(save_steps=1, save_total_limit=1)
    assert run.checkpoints() == ["checkpoint-1", "checkpoint-4"]


def test_checkpoints_vouch_only_for_what_train_writes(run):
    run(save_steps=2)
    expected = run.bits()
    parity.drop_export(run.output)
    (run.output / "merges.txt").write_text("mine")
    assert_refused(run, run.output, "merges.txt", resume=True)
    (run.output / "merges.txt").unlink()
    shutil.copytree(models.folder("llama", "bf16"), run.output, dirs_exist_ok=True)
    assert_refused(run, run.output, "model.safetensors", resume=True)
    assert "Going on from" in run(resume=True, overwrite_output_dir=True).stderr
    assert run.bits() == expected


def test_overwriting_swaps_a_model_for_an_adapter(run):
    run()
    assert_refused(run, run.output, "model.safetensors", lora_rank=2)
    run(lora_rank=2, overwrite_output_dir=True)
    assert [path.name for path in run.output.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert not (run.output / "config.json").exists()


def test_merge_replaces_only_the_same_merge(overspill, tmp_path):
    out = shutil.copytree(models.folder("llama", "bf16"), tmp_path / "out")
    peft_adapter("llama", tmp_path / "one")
    other = peft_adapter("llama", tmp_path / "other", target_modules=["o_proj"])

    def merge(adapter="one", **flags):
        flags |= {"adapter": tmp_path / adapter, "output_dir": out}
        return overspill("merge", models.folder("llama"), **flags)

    assert_refused(merge, out, "model.safetensors")
    merge(overwrite_output_dir=True)
    merge()
    assert_refused(merge, out, "model.safetensors", adapter="other")
    assert_refused(merge, out, "model.safetensors", save_dtype="bf16")
    edit_json(out / "generation_config.json", temperature=0.5)
    assert_refused(merge, out, "generation_config.json")
    merge("other", overwrite_output_dir=True)
    parity.assert_tensors_agree(
        parity.read_weights(out), dict(other.merge_and_unload().named_parameters())
    )


def test_save_pretrained_replaces_only_an_export(open_engine, tmp_path):
    folder, out = models.folder("llama"), tmp_path / "out"
    shutil.copytree(folder, out)
    engine, before = open_engine(folder, max_steps=9), contents(out)
    with pytest.raises(osp.InputError, match=r"model\.safetensors"):
        engine.save_pretrained(out)
    assert contents(out) == before
    open_engine(folder, overwrite_output_dir=True).save_pretrained(out)

    seen = set()
    for change in (
        (out / RECORD).unlink,  # as the first release left it
        lambda: edit_json(out / "config.json", use_cache=False),
        lambda: (out / "vocab.json").write_text("mine"),
    ):
        change()
        engine.train_batch(ROWS)
        engine.save_pretrained(out)
        seen.add((out / "model.safetensors").read_bytes())
    assert len(seen) == 3
    assert (out / "vocab.json").read_text() == "mine"


# ---- Finished runs


@pytest.mark.parametrize("flags", [{}, {"save_steps": 2}, {"lora_rank": 2}], ids=str)
def test_a_finished_run_is_done_and_another_is_refused(run, tmp_path, flags):
    run.flags |= flags
    run()
    edit_json(run.output / "generation_config.json", temperature=0.5)
    before = contents(run.output)
    edit_json(run.model / "config.json", transformers_version="9.9")
    assert "already finished" in run(resume=True, report=tmp_path / "report.json").stderr
    assert contents(run.output) == before

    other_rows = models.write_rows(tmp_path / "other.jsonl", ROWS[1:])
    assert_refused(run, run.output, "data has changed", resume=True, data=other_rows)
    assert_refused(run, run.output, "generation_config.json", resume=True, max_steps=5)
    assert_refused(run, run.output, "save_dtype was f32", resume=True, save_dtype="bf16")
    edit_json(run.model / "config.json", rms_norm_eps=0.01)
    assert_refused(run, run.output, "differs in rms_norm_eps", resume=True)
    run(resume=True, overwrite_output_dir=True)
    assert run.log()[0]["loss"] != json.loads(before["log.jsonl"][0].split(b"\n")[0])["loss"]
    shutil.copy(models.folder("llama", "bf16") / "model.safetensors", run.model)
    assert_refused(run, run.output, "another model's weights", resume=True)


def test_a_checkpoint_knows_the_models_config(run):
    run(save_steps=2)
    parity.drop_export(run.output)
    (run.output / RECORD).unlink()
    edit_json(run.model / "config.json", sliding_window=None)  # absent, it can have a default
    assert_refused(run, run.output, "differs in sliding_window", resume=True)


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2}], ids=str)
def test_an_engine_that_finds_its_run_done_has_the_trained_weights(open_engine, tmp_path, flags):
    flags |= {"max_steps": 3, "learning_rate": 0.01, "resume": True, "dtype": "f32"}
    first, second = (open_engine(models.folder("llama"), **flags) for _ in range(2))
    untrained = second.evaluate(ROWS)
    assert len(first.fit(ROWS, tmp_path / "out")) == 3
    first.save_pretrained(tmp_path / "out")  # as scripts for Trainer do
    assert second.fit(ROWS, tmp_path / "out") == []
    second.save_pretrained(tmp_path / "out")
    assert second.global_steps == 3
    assert second.evaluate(ROWS) == first.evaluate(ROWS) != untrained
    second.save_pretrained(tmp_path / "again")
    assert not parity.distance(*(parity.read_weights(tmp_path / n) for n in ("out", "again")))


# ---- Folders of the first release


def as_first_release(output):
    """It wrote no record, and only these keys."""
    keys = {"format", "steps", "updates", "skipped_in_a_row", "loss_scale", "hysteresis_left"}
    keys |= {"clean_steps", "data", "frozen_weights", "began_at", "rank_batch_size", "recipe"}
    (output / RECORD).unlink()
    for path in output.glob("checkpoint-*/state.json"):
        before = xxhash.xxh3_128_hexdigest(path.read_bytes())
        path.write_text(json.dumps({key: json.loads(path.read_text())[key] for key in keys}))
        after, sums = xxhash.xxh3_128_hexdigest(path.read_bytes()), path.parent / "checksums.xxh128"
        sums.write_text(sums.read_text().replace(before, after))


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2}], ids=str)
def test_its_checkpoints_resume_and_vouch_for_its_export(run, tmp_path, flags):
    run.flags |= flags
    run(save_steps=2)
    expected = run.bits()
    as_first_release(run.output)
    other_rows = models.write_rows(tmp_path / "other.jsonl", ROWS[1:])
    assert_refused(run, run.output, "`overspill tokenize`", resume=True, data=other_rows)
    assert "Going on from" in run(resume=True).stderr
    assert run.bits() == expected

    as_first_release(run.output)
    for name in run.checkpoints():
        shutil.rmtree(run.output / name)
    assert_refused(run, run.output, ".safetensors", resume=True)


def test_its_export_tells_the_config_that_its_checkpoints_do_not(run):
    run(save_steps=2)
    as_first_release(run.output)
    edit_json(run.model / "config.json", rms_norm_eps=0.01)
    assert_refused(run, run.output, "differs in rms_norm_eps", resume=True)


# ---- Exports that fail


def disturbed(run, disturb, **flags):
    """What the run says, and its status, if `disturb` happens after its first step."""
    with run.start(**flags) as process:
        read_until(process.stderr, "step 1/")
        disturb(process)
        return process.stderr.read(), process.wait()


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2}], ids=str)
def test_the_export_needs_nothing_more_of_the_source(run, flags):
    (run.model / "chat_template.jinja").write_text("before")

    def disturb(_):
        (run.model / "chat_template.jinja").write_text("after")
        shutil.rmtree(run.model)

    said, status = disturbed(run, disturb, **flags)
    assert status == 0, said
    assert (run.output / "chat_template.jinja").read_text() == "before"


@pytest.mark.quick
def test_a_failed_export_leaves_a_checkpoint_to_finish_from(run):
    expected, mine = twin_weights(run), run.output / "model.safetensors"
    said, status = disturbed(run, lambda _: mine.write_text("mine"), save_strategy="no")
    assert (status, mine.read_text()) == (1, "mine")
    assert re.search(f"{mine}.*checkpoint-4.*--resume", said)
    mine.unlink()
    assert "step 4/" not in run(resume=True).stderr
    assert parity.distance(parity.read_weights(run.output), expected) == 0
    assert len(run.log()) == 4


@pytest.mark.parametrize("cause", ["limit", "folder"])
def test_an_export_is_saved_where_there_is_room(run, cause):
    expected = twin_weights(run)

    def disturb(process):
        if cause == "limit":
            limit = (run.model / "model.safetensors").stat().st_size * 3 // 4
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        else:
            process.send_signal(signal.SIGSTOP)
            shutil.rmtree(run.output)
            run.output.touch()
            process.send_signal(signal.SIGCONT)

    said, status = disturbed(run, disturb)
    (rescued,) = run.output.parent.glob("out-rescued-*")
    assert status == 1
    assert f"saved in {rescued} instead" in said
    assert parity.distance(dict(models.load(rescued).named_parameters()), expected) == 0


# ---- Ranks


def test_ranks_obey_the_rule_and_save_a_failed_export(paced_on, run):
    run.overspill, mine = paced_on(2), run.output / "generation_config.json"
    run.flags |= {"threads": 1, "zero_stage": 3}
    mine.write_text("mine")
    assert_refused(run, run.output, str(mine))
    mine.unlink()
    (error,) = errors_in(run(env={"BEFORE_PASS": f"2 echo mine >{mine}"}, status=1).stderr)
    assert "checkpoint-4" in error
    mine.unlink()
    assert "Saved the model" in run(resume=True).stderr
    assert "already finished" in run(resume=True).stderr


# ---- What an export holds

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CHAT = {"messages": [chats.says("user", "When?"), chats.says("assistant", "Noon.")]}


def end_tokens(folder):
    return transformers.GenerationConfig.from_pretrained(folder).eos_token_id


@pytest.fixture
def base(tmp_path):
    """A base model, whose EOS is not what its template ends turns with; and those two ids."""
    folder = models.copy(models.folder("llama", vocab_size=264), tmp_path / "base")
    chats.write_tokenizer(folder, TEMPLATE)
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids("</s>")}))
    return folder, [ids("</s>"), ids("<|end|>")]


@pytest.mark.parametrize("flags", [{}, {"lora_rank": 2}], ids=str)
def test_an_export_lists_the_end_of_a_turn(overspill, tmp_path, base, flags):
    folder, ids = base
    Run(overspill, tmp_path, "chats", folder, [CHAT], **flags)()
    assert end_tokens(tmp_path / "chats") == ids
    Run(
        overspill,
        tmp_path,
        "texts",
        folder,
        [{"text": "Noon."}],
        eval_data=tmp_path / "chats.jsonl",
        **flags,
    )()
    assert end_tokens(tmp_path / "texts") == ids[0]
    bare = models.copy(models.folder("llama", vocab_size=264), tmp_path / "bare", eos_token_id=7)
    (bare / "generation_config.json").unlink()
    Run(overspill, tmp_path, "lent", bare, [CHAT], tokenizer=folder, **flags)()
    assert end_tokens(tmp_path / "lent") == [7, *ids]
    if flags:
        overspill("merge", folder, adapter=tmp_path / "chats", output_dir=tmp_path / "merged")
        assert end_tokens(tmp_path / "merged") == ids


def test_the_end_of_a_turn_outlasts_a_checkpoint(open_engine, tmp_path, base):
    folder, ids = base
    first, second = (open_engine(folder, max_steps=2) for _ in range(2))
    first.train_batch([CHAT])
    first.save_checkpoint(tmp_path / "saved")
    second.load_checkpoint(tmp_path / "saved")
    for engine in (first, second):
        engine.save_pretrained(tmp_path / "out")
        assert end_tokens(tmp_path / "out") == ids


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_merge_has_the_adapters_template(overspill, tmp_path, base, name):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    peft.get_peft_model(models.load(base[0]), peft.LoraConfig()).save_pretrained(adapter)
    (adapter / name).write_text("T" if name.endswith("jinja") else '{"chat_template": "T"}')
    overspill("merge", base[0], adapter=adapter, output_dir=out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (tokenizer.chat_template, tokenizer.eos_token) == ("T", "</s>")


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapters_export_holds_its_whole_tensors(overspill, tmp_path, tied):
    folder, adapter = models.folder("llama", tie_word_embeddings=tied), tmp_path / "adapter"
    config = peft.LoraConfig(modules_to_save=["embed_tokens", "norm"], ensure_weight_tying=tied)
    peft.get_peft_model(models.load(folder), config).save_pretrained(adapter)
    run = Run(overspill, tmp_path, folder=folder, adapter=adapter, max_steps=2, dtype="f32")
    run(eval_data=run.flags["data"])
    assert parity.read_weights(run.output).keys() == parity.read_weights(adapter).keys()
    with torch.no_grad():
        loss, _ = parity.mean_loss(
            peft.PeftModel.from_pretrained(models.load(folder), run.output), ROWS
        )
    assert json.loads((run.output / "eval.jsonl").read_text())["loss"] == pytest.approx(
        loss.item(), rel=1e-5
    )
