"""A tiny model of every language-model architecture in transformers, offloaded and not.

`python -m bench.support.architectures [NAME...]` prints a verdict for each, such as causal/llama.
"""

import contextlib
import copy
import json
import multiprocessing
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from overspill import OverspillError
from overspill.torch import OffloadAdamW, _fetching, from_pretrained, gather

KINDS = {
    "causal": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": ("AutoModelForMaskedLM", modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (
        "AutoModelForSeq2SeqLM",
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
}
NAMES = [f"{kind}/{name}" for kind, (_, names) in KINDS.items() for name in names]

# A configuration's numbers are lowered to these, by the end of their names. The first match counts.
CEILINGS = {
    ("vocab_size", "vocab_size_per_layer_input"): 300,
    ("kv_shared_layers", "nextn_predict_layers", "mtp_layers"): 0,
    ("k_dense_replace", "dense_layers", "n_group", "topk_group", "n_groups"): 1,
    ("layers", "n_layer", "depth"): 4,
    ("per_tok", "per_token", "top_k", "topk", "moe_k", "selected_experts"): 2,
    ("experts", "expert_num"): 4,
    ("heads", "n_head", "head_num"): 4,
    ("rotary_dim",): 8,
    ("qk_head_dim",): 32,
    ("head_dim", "d_kv", "d_head", "head_size", "kv_channels", "d_state", "state_size"): 16,
    ("lora_rank", "chunk_size", "per_layer_input"): 16,
    ("intermediate_size", "ffn_dim", "d_ff", "ffn_hidden_size", "d_inner", "dff", "mlp_dim"): 96,
    ("_size_mlp", "hidden_dim", "n_inner"): 96,
    ("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "emb_dim", "dim"): 64,
    ("lru_width", "embedding_dim"): 64,
}
# For a last try, where a default of None does not run.
BLANKS = {"head_dim": 16, "num_key_value_heads": 4, "num_experts_per_tok": 2, "n_routed_experts": 4}
BLANKS |= {"n_shared_experts": 1, "num_experts": 4, "moe_intermediate_size": 96}
# What the rules above leave inconsistent.
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
CHANGES: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "blenderbot": {"encoder_layers": 2, "decoder_layers": 2},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "funnel": {"block_sizes": [1, 1]},
    "xmod": {"default_language": "en_XX"},
    "esm": {"vocab_size": 300, "pad_token_id": 1, "mask_token_id": 4},
    "reformer": {
        "hidden_dropout_prob": 0.0,  # it seeds its dropout afresh, so no two runs would agree
        "local_attention_probs_dropout_prob": 0.0,
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 4,
    },
}
MOST_PARAMETERS = 30_000_000
SECONDS = 300
PIECE_BYTES = 8 << 10  # so that most matrices are cut
ROUNDING = 1e-4  # of a tensor's norm


def _lowered(name: str, value: Any) -> Any:
    if type(value) is not int:
        return value
    if name.endswith(("token_id", "token_index")):
        return value if value < 300 else 290 + value % 10
    ceiling = next((most for ends, most in CEILINGS.items() if name.endswith(ends)), value)
    return min(value, ceiling)


def _four_layers(kinds: list[Any]) -> list[Any]:
    """Of a list with an item for each layer, four that include each kind if they can."""
    distinct = [each for i, each in enumerate(kinds) if each not in kinds[:i]]
    return (distinct * 4)[:4]


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    layers = {
        value
        for name, value in settings.items()
        if str(name).endswith(("layers", "n_layer")) and type(value) is int and value > 4
    }
    small: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            small[name] = _shrunk(value)
        elif isinstance(value, list):
            kept = _four_layers(value) if len(value) in layers else value
            small[name] = [_lowered(str(name), each) for each in kept]
        else:
            small[name] = _lowered(str(name), value)
    return small


def tiny_configs(name: str) -> Iterator[Any]:
    """Some classes refuse the settings that they derive themselves, so there are several tries."""
    kind, model_type = name.split("/")
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict()
    small = _shrunk(defaults)
    changes = CHANGES.get(model_type, {}).copy()
    if kind == "causal" and "is_decoder" in defaults:
        changes["is_decoder"] = True
    if kind == "seq2seq" and defaults.get("decoder_start_token_id") is None:
        changes["decoder_start_token_id"] = 0
    if defaults.get("pad_token_id", 0) is None:
        changes.setdefault("pad_token_id", 0)
    differing = {key: value for key, value in small.items() if value != defaults[key]}
    numbers = {key: value for key, value in differing.items() if not isinstance(value, list)}
    flat = {key: value for key, value in numbers.items() if not isinstance(value, dict)}
    filled = {key: value for key, value in BLANKS.items() if defaults.get(key, 0) is None}
    for settings in differing, numbers, flat, differing | filled:
        with contextlib.suppress(Exception):
            yield config_class(**copy.deepcopy(settings | changes))


def _results(model: Any) -> dict[str, torch.Tensor]:
    """A generation, a training step, and the next loss."""
    ids = torch.randint(5, 200, (2, 16), generator=torch.Generator().manual_seed(1))
    results = {}
    torch.manual_seed(0)
    if model.can_generate() and getattr(model, "_generates", True):
        options = {"do_sample": False, "num_beams": 1, "min_new_tokens": 3, "max_new_tokens": 3}
        made = model.generate(
            ids[:, :5], return_dict_in_generate=True, output_logits=True, **options
        )
        results |= {"tokens": made.sequences, "logits": torch.stack(made.logits)}
    optimizer = OffloadAdamW(model.train().parameters(), lr=1e-3, eps=1e-3)
    torch.manual_seed(0)
    loss = model(input_ids=ids, labels=ids).loss.mean()
    loss.backward()
    results["loss"] = loss.detach()
    results["gradients"] = torch.cat(
        [gather(each.grad).flatten() for each in model.parameters() if each.grad is not None]
    )
    results["norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    with torch.no_grad():
        results["next loss"] = model(input_ids=ids, labels=ids).loss.mean()
    return results


def _reference(name: str, folder: Path) -> tuple[bool, dict[str, torch.Tensor]]:
    """Saves a model that plain PyTorch can train, and says whether it also generates."""
    auto = getattr(transformers, KINDS[name.partition("/")[0]][0])
    failure: Exception = ValueError("it has no tiny configuration")
    for config in tiny_configs(name):
        for generates in True, False:
            try:
                with torch.device("meta"):
                    if auto.from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                        raise ValueError("it stays too large")
                torch.manual_seed(0)
                auto.from_config(copy.deepcopy(config), dtype=torch.float32).save_pretrained(folder)
                torch.manual_seed(0)
                model = auto.from_pretrained(folder)
                for each in model.parameters():  # a kernel's bits may depend on alignment
                    each.data = each.data.clone()
                model._generates = generates
                results = _results(model)
                if all(each.isfinite().all() for each in results.values()):
                    return generates, results
                raise ValueError("its results are not finite")
            except Exception as error:
                failure = error
    raise failure


class Verdict(NamedTuple):
    # "exact" and "close" agree, "refused" and "failed" raise, and "wrong" differs in silence.
    # "untried" does not run in plain PyTorch.
    outcome: str
    detail: str = ""


def _differing(ours: dict[str, Any], theirs: dict[str, Any], share: float) -> list[str]:
    def differs(mine: torch.Tensor, wanted: torch.Tensor) -> bool:
        mine, wanted = mine.double(), wanted.double()
        return mine.shape != wanted.shape or not (mine - wanted).norm() <= share * wanted.norm()

    return [key for key in theirs if differs(ours[key], theirs[key])]


def _describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r:.200} at {Path(frame.filename).name}:{frame.lineno}"


def compare(name: str, folder: Path) -> Verdict:
    """With whole ops, and with cut ones in two budgets, which must give the same bits."""
    try:
        generates, wanted = _reference(name, folder / "model")
    except Exception as error:
        return Verdict("untried", _describe(error))

    def offloaded(memory: str, piece_bytes: int) -> dict[str, torch.Tensor]:
        auto = getattr(transformers, KINDS[name.partition("/")[0]][0])
        usual, _fetching.PIECE_BYTES = _fetching.PIECE_BYTES, piece_bytes
        try:
            torch.manual_seed(0)
            try:
                model = from_pretrained(folder / "model", auto, memory=memory, offload_dir=folder)
            except MemoryError as refusal:
                return offloaded(str(refusal).split()[-3], piece_bytes)
            model._generates = generates
            return _results(model)
        finally:
            _fetching.PIECE_BYTES = usual

    try:
        whole = offloaded("1GiB", _fetching.PIECE_BYTES)
        ample, tight = offloaded("1GiB", PIECE_BYTES), offloaded("3MiB", PIECE_BYTES)
    except Exception as error:
        return Verdict(
            "refused" if isinstance(error, OverspillError) else "failed", _describe(error)
        )
    wrong = _differing(whole, wanted, ROUNDING)
    wrong += [f"{key} when cut" for key in _differing(ample, wanted, ROUNDING)]
    wrong += [f"{key} between budgets" for key in _differing(tight, ample, 0)]
    if wrong:
        return Verdict("wrong", ", ".join(wrong))
    rounded = _differing(whole, wanted, 0)
    return Verdict("close", ", ".join(rounded)) if rounded else Verdict("exact")


def _judge_here(name: str, folder: Path) -> None:
    torch.set_num_threads(1)  # on more, PyTorch's own sums do not repeat bit for bit
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    (folder / "verdict").write_text(json.dumps(compare(name, folder)))


def judge(name: str, scratch: Path) -> Verdict:
    """In a forked process, which a crash or a hang ends alone. `scratch` is on a disk."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        child = multiprocessing.get_context("fork").Process(
            target=_judge_here, args=(name, Path(folder))
        )
        child.start()
        child.join(SECONDS)
        child.kill()
        child.join()
        if not (verdict := Path(folder, "verdict")).exists():
            return Verdict("failed", f"its process ended with status {child.exitcode}")
        return Verdict(*json.loads(verdict.read_text()))


def sweep(scratch: Path, names: list[str]) -> Iterator[tuple[str, Verdict]]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:  # imports what all share, once
        config = next(tiny_configs("causal/llama"))
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name in names:
        yield name, judge(name, scratch)


def outcomes(scratch: str, every: int) -> dict[str, str]:
    return {name: verdict.outcome for name, verdict in sweep(Path(scratch), NAMES[::every])}


if __name__ == "__main__":
    for name, verdict in sweep(Path(), sys.argv[1:] or NAMES):
        print(name, *verdict, flush=True)
