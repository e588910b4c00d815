"""What the parity tests share: PyTorch's answers, ours in the same form, and their distance."""

import json
import shutil

import models
import torch
from safetensors.torch import load_file, save_file

ROUNDING = 1e-4  # relative; what two orders of summation may differ by in f32

# Without momentum, and with an epsilon that dwarfs every gradient, Adam's step is -GAIN * gradient.
GAIN = 2.0**10
LINEAR_STEP = {
    "max_steps": 1,
    "adam_beta1": 0,
    "adam_epsilon": 2.0**30,
    "learning_rate": 2.0**30 * GAIN,
    "max_grad_norm": 0,
}


def read_weights(folder):
    files = sorted(folder.glob("*.safetensors"))
    assert files, f"{folder} holds no weights"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


UNTIMED = {"seconds": 0, "tokens_per_second": 0}  # what differs between two logs of one run


def read_log(folder, name="log.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def mask_prompts(rows):
    """Takes the first third of every second row out of the loss."""
    for row in rows[::2]:
        prompt = len(row["input_ids"]) // 3
        row["labels"] = [-100] * prompt + row["input_ids"][prompt:]
    return rows


def mean_loss(model, rows):
    """The loss over all targets, and their number. Each row runs alone, so nothing is padded."""
    total, count = 0, 0
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        targets = torch.tensor(row.get("labels", row["input_ids"])[1:], dtype=torch.long)
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        count += int((targets >= 0).sum())
    return total / count, count


def torch_gradients(model, rows, autocast=None):
    model.zero_grad()
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss, _ = mean_loss(model, rows)
    loss.backward()
    return loss.item(), {
        name: torch.zeros_like(p) if ".indexer." in name and p.grad is None else p.grad
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def train(overspill, folder, rows, output, **flags):
    """Trains on the rows in order, in f32 unless told otherwise. Returns the log."""
    data = models.write_rows(output.with_suffix(".jsonl"), rows)
    flags = {"dtype": "f32", "save_dtype": "f32", "no_shuffle": True} | flags
    overspill("train", folder, data=data, output_dir=output, **flags)
    return read_log(output)


def drop_export(output):
    """Turns a finished run into one that was killed during its last step."""
    if (output / "log.jsonl").exists():
        shutil.rmtree(output / f"checkpoint-{read_log(output)[-1]['step']}", ignore_errors=True)
    for path in [*output.glob("*.safetensors"), *output.glob("adapter_config.json")]:
        path.unlink()
    (output / "config.json").unlink(missing_ok=True)


def our_gradients(overspill, folder, rows, output, start=None, **flags):
    """The loss and gradients of one step over all rows, from the weights in `start` or `folder`."""
    flags = LINEAR_STEP | {"per_device_train_batch_size": len(rows)} | flags
    (step,) = train(overspill, folder, rows, output, **flags)
    before, after = read_weights(start or folder), read_weights(output)
    for name in [name for name in after if name.endswith(".layer_scalar")]:  # a buffer
        assert torch.equal(after.pop(name), before.pop(name).float())
    if any(".experts." in name or "_moe." in name for name in after) and not start:
        assert after.keys() == before.keys()  # and transformers renames or fuses those as it loads
        before, after = (dict(models.load(f).named_parameters()) for f in (folder, output))
    if "wte.weight" in before:  # the published GPT-2 has no prefix, and exports do
        before = {f"transformer.{name}": tensor for name, tensor in before.items()}
    return step["loss"], {name: (before[name].float() - after[name]) / GAIN for name in after}


def first_loss(overspill, folder, rows, output, **flags):
    flags |= {"max_steps": 1, "per_device_train_batch_size": len(rows)}
    return train(overspill, folder, rows, output, **flags)[0]["loss"]


def evaluate(overspill, folder, rows, scratch, **flags):
    data = models.write_rows(scratch / "eval.jsonl", rows)
    return overspill("eval", folder, data=data, **{"dtype": "f32"} | flags).rows[0]


def generate(overspill, folder, rows, scratch, new_tokens, **flags):
    path = models.write_rows(scratch / "prompts.jsonl", rows)
    flags = {"dtype": "f32", "temperature": 0, "ignore_eos": True} | flags
    result = overspill("generate", folder, "--input", path, max_new_tokens=new_tokens, **flags)
    assert len(result.rows) == len(rows)
    return result.rows


@torch.no_grad()
def assert_greedy(model, outputs, new_tokens):
    """Each new token is the model's first choice after those before it, at its probability."""
    for row in outputs:
        new = row["token_ids"]
        assert len(new) == new_tokens
        logits = model(torch.tensor([row["input_ids"] + new[:-1]])).logits[0, -new_tokens:]
        best = logits.log_softmax(-1).max(-1)
        assert new == best.indices.tolist()
        torch.testing.assert_close(
            torch.tensor(row["logprobs"]), best.values, rtol=ROUNDING, atol=ROUNDING
        )


def norm(tensors):
    return sum(float(tensor.detach().double().square().sum()) for tensor in tensors) ** 0.5


def distance(ours, theirs):
    return norm(ours[name] - theirs[name] for name in theirs)


def assert_tensors_agree(ours, theirs):
    """Tensor by tensor. Some gradients, such as a key bias's, are zero but for rounding noise."""
    assert ours.keys() == theirs.keys()
    noise = 1e-7 * norm(theirs.values())
    errors = {
        name: norm([ours[name] - tensor]) / (norm([tensor]) + noise / ROUNDING)
        for name, tensor in theirs.items()
    }
    wrong = {name: error for name, error in errors.items() if not error <= ROUNDING}
    assert not wrong, wrong


def assert_gradient_is_slope(overspill, folder, rows, scratch, file, **flags):
    """For dropout, whose masks only we can repeat. Overwrites the weights in `file`."""
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    _, gradients = our_gradients(overspill, folder, rows, scratch / "out", file.parent, **flags)
    slope, reach = norm(gradients.values()), 2e-3
    losses = []
    for sign in (1, -1):
        save_file({n: weights[n] + sign * reach / slope * gradients[n] for n in weights}, file)
        losses.append(first_loss(overspill, folder, rows, scratch / f"out{sign}", **flags))
    assert abs((losses[0] - losses[1]) / (2 * reach) - slope) <= 2e-3 * slope
