"""lm-eval on three small tasks, through a server or through transformers."""

import json
import statistics
from pathlib import Path
from typing import Any

import lm_eval

from bench.support import texts


def write_questions(path: Path, count: int) -> None:
    """Each offers the end of its own paragraph's start, and those of the next two."""
    words = [paragraph.split() for paragraph in texts.english()[: count + 2]]
    with path.open("w") as file:
        for i in range(count):
            ends = [" ".join(each[12:18]) for each in words[i : i + 3]]
            row = {"start": " ".join(words[i][:12]), "ends": ends, "text": " ".join(words[i][:40])}
            print(json.dumps(row), file=file)


def tasks_over(path: Path) -> list[dict[str, Any]]:
    data = {"data_files": {"test": str(path)}, "cache_dir": str(path.parent / "datasets")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    kinds: dict[str, dict[str, Any]] = {
        "multiple_choice": {"doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
        "generate_until": {
            "doc_to_text": "start",
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 12, "do_sample": False},
        },
    }
    return [common | fields | {"task": kind, "output_type": kind} for kind, fields in kinds.items()]


def scores(model: str, folder: str, questions: int, url: str | None) -> dict[str, float]:
    path = Path(folder, "questions.jsonl")
    write_questions(path, questions)
    served = {"model": model, "base_url": url, "tokenizer_backend": "huggingface"}
    done = lm_eval.simple_evaluate(
        model="local-completions" if url else "hf",
        model_args=served if url else {"pretrained": model, "dtype": "float32"},
        tasks=tasks_over(path),
        batch_size=4,
        device="cpu",
        bootstrap_iters=0,
    )
    results, samples = done["results"], done["samples"]
    chosen = [
        float(each[0]) for row in samples["multiple_choice"] for each in row["filtered_resps"]
    ]
    written = [row["filtered_resps"][0] for row in samples["generate_until"]]
    return {
        "accuracy": results["multiple_choice"]["acc,none"],
        "mean log-likelihood of a choice": statistics.mean(chosen),
        "perplexity of a word": results["loglikelihood_rolling"]["word_perplexity,none"],
        "sum of the characters written": sum(map(ord, "".join(written))),
    }
