"""Real text that needs no download."""

import json
import pydoc_data.topics
from collections.abc import Iterable
from pathlib import Path


def english() -> list[str]:
    """Paragraphs of prose that every Python has: its language reference."""
    text = "\n\n".join(pydoc_data.topics.topics.values())
    return [" ".join(part.split()) for part in dict.fromkeys(text.split("\n\n")) if len(part) > 200]


def write_texts(path: Path, texts: Iterable[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
