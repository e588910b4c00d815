"""The README.md of an export, as huggingface_hub and a Markdown parser read it."""

import json

import mock_hub
import models
import parity
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from runs import ROWS, Run

pytestmark = pytest.mark.quick


def items(folder):
    """Each list item's label and value. Nothing else in one may be markup."""
    found = {}
    tokens = MarkdownIt("commonmark").parse(ModelCard.load(folder / "README.md").text)
    for token in [token for token in tokens if token.type == "inline" and token.level > 1]:
        assert {part.type for part in token.children} <= {"text", "code_inline"}
        *label, value = token.children
        found["".join(part.content for part in label).removesuffix(": ")] = value.content
    return found


def test_it_tells_of_the_run_and_follows_its_weights(overspill, tmp_path):
    hub = mock_hub.Hub({path.name: path.read_bytes() for path in models.folder("llama").iterdir()})
    run = Run(overspill, tmp_path, folder="owner/tiny", lora_rank=2, max_steps=4, save_steps=2)
    env = hub.environment(tmp_path)
    try:
        run(eval_data=run.flags["data"], eval_steps=2, env=env)
        overspill("merge", run.output, output_dir=tmp_path / "merged", env=env)
        overspill("merge", run.output / "checkpoint-2", output_dir=tmp_path / "early", env=env)
    finally:
        hub.close()
    front, card = ModelCard.load(run.output / "README.md").data, items(run.output)
    assert (front.base_model, front.library_name) == ("owner/tiny", "peft")
    state = json.loads((run.output / "checkpoint-2/state.json").read_text())
    assert card.items() >= {
        ("Base model", "owner/tiny@" + hub.commit),
        ("Steps of training", "4"),
        ("learning_rate", "0.001"),
        ("lora_rank", "2"),
        ("Rows", str(len(ROWS))),
        ("XXH3-64 of the tokenized rows", state["data"]),
    }
    early, last = (row["loss"] for row in parity.read_log(run.output, "eval.jsonl"))
    assert float(card["Loss"]) == pytest.approx(last, rel=1e-5)
    assert items(tmp_path / "merged") == card
    assert float(items(tmp_path / "early")["Loss"]) == pytest.approx(early, rel=1e-5)
    assert str(tmp_path) not in (run.output / "README.md").read_text()


def test_text_stays_text_and_a_resume_changes_no_byte(overspill, tmp_path):
    name, targets = "a``b` [c](d) <e>\n---\nlicense: x", ".*_proj|`<b>*x*</b>"
    base = models.copy(models.folder("llama"), tmp_path / "private" / name)
    flags = {"lora_rank": 2, "lora_target_modules": targets, "max_steps": 4, "save_steps": 2}
    run = Run(overspill, tmp_path, folder=base, **flags)
    run(eval_data=run.flags["data"])
    text = (run.output / "README.md").read_text()
    assert "private" not in text
    assert ModelCard(text).data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}
    assert items(run.output)["Base model"] == name.replace("\n", " ")
    assert items(run.output)["lora_target_modules"] == targets
    run.arguments = ("train", base.rename(tmp_path / "moved"))
    (run.output / "README.md").unlink()
    run.again(eval_data=run.flags["data"], memory="48MiB", threads=1)
    assert (run.output / "README.md").read_text() == text


def test_only_an_unchanged_card_is_replaced(overspill, open_engine, tmp_path):
    run = Run(overspill, tmp_path, folder=models.folder("llama"), overwrite_output_dir=True)
    run(max_steps=1)
    run(max_steps=2)
    assert items(run.output)["Steps of training"] == "2"
    card = run.output / "README.md"
    edited = card.read_text().replace("## Recipe", "## My recipe")
    card.write_text(edited)
    run(max_steps=3)
    open_engine(models.folder("llama")).save_pretrained(run.output)
    assert card.read_text() == edited
    assert (
        "README.md" not in json.loads((run.output / "overspill_record.json").read_text())["files"]
    )
