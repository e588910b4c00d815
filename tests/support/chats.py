"""Real chat templates, conversations for them, and small tokenizers that know their markup."""

import importlib.util
import json
import re
from pathlib import Path

import tokenizers
import transformers
from vocabularies import byte_tokenizer

TRL = Path(importlib.util.find_spec("trl").origin).parent  # found, not imported
TEMPLATES = {path.stem: path.read_text() for path in sorted(TRL.glob("chat_templates/*.jinja"))}
INDEXED = (
    "{% for i in range(messages|length) %}{{ '<|' + messages[i].role + '|>\n' }}"
    "{{ messages[i].content }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt }}"
)
INDEXED_WITH_TAGS = INDEXED.replace(
    "{{ messages[i].content }}<|end|>",
    "{% generation %}{{ messages[i].content }}<|end|>{% endgeneration %}{{ '' }}",
)


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": "call12345", "type": "function", "function": function}


def function(name, description, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


TOOLS = [
    function(
        "forecast",
        'Tomorrow\'s "weather" in <a> town & around, in °C',
        ["town"],
        town={"type": "string", "description": "Such as Århus\nor 東京"},
        unit={"type": "string", "enum": ["C", "F"], "default": "C", "description": "Scale"},
        days={"type": "array", "items": {"type": "integer"}, "description": "Offsets"},
        near={
            "type": "object",
            "description": "A place",
            "properties": {"km": {"type": "number", "minimum": 0.5, "description": "Radius"}},
            "required": ["km"],
            "nullable": True,
        },
    ),
    function("clock", "The time", []),
]
FORECAST = call("forecast", town="Århus", days=[1, 2], near={"km": 1e-5, "dry": True, "by": None})
ANSWER = says("tool", '{"sky": "clear"}', name="forecast", tool_call_id="call12345")
SYSTEM, QUESTION = says("system", "Be brief."), says("user", "Rain tomorrow?")
CONVERSATIONS = {
    "question": {"messages": [QUESTION]},
    "exchange": {"messages": [QUESTION, says("assistant", "None at all.")]},
    "long": {
        "messages": [
            SYSTEM,
            QUESTION,
            says("assistant", "None at all."),
            says("user", "None at all."),
            says("assistant", "Quite so, naïve 世界 🙂"),
            says("user", "Thanks"),
            says("assistant", "Thanks"),
        ]
    },
    "awkward": {
        "messages": [
            says("system", " {{ 7 * 7 }} {% raw %}\u00a0\n"),
            says("user", "\n\t'a' \"b\" \\ <c> & \x00 \u2028 🙂\u3000"),
            says("assistant", "  spaced\r\n\n"),
            says("user", ""),
        ]
    },
    "thinking": {
        "messages": [
            QUESTION,
            says("assistant", "<think>\nLook up.\n</think>\n\nNo."),
            says("user", "Sure?"),
            says("assistant", "Yes.", reasoning_content="Blue sky.", thinking="Blue sky."),
        ]
    },
    "parts": {
        "messages": [says("user", parts("Rain ", "tomorrow?")), says("assistant", parts("No."))]
    },
    "offered": {"messages": [SYSTEM, QUESTION], "tools": TOOLS},
    "tool": {
        "messages": [
            QUESTION,
            says("assistant", "", tool_calls=[FORECAST]),
            ANSWER,
            says("assistant", "No rain."),
        ],
        "tools": TOOLS,
    },
    "two tools": {
        "messages": [
            SYSTEM,
            QUESTION,
            says("assistant", "Checking.", tool_calls=[FORECAST, call("clock")]),
            ANSWER,
            says("tool", "12:00", name="clock", tool_call_id="call12345"),
        ],
        "tools": TOOLS,
    },
}

MARKUP = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")


def write_tokenizer(folder, template=None, bos=False, stops=()):
    """One token for each byte, and a special one for each piece of the template's markup."""
    return save_tokenizer(byte_tokenizer(), folder, template, bos, stops)


def write_word_tokenizer(folder, template=None):
    """In the manner of Llama 2: a leading space, merges across spaces' marks, and BOS."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    model.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator(["Rain tomorrow? None at all. one two three four"], trainer)
    return save_tokenizer(model, folder, template, bos=True, stops=())


def save_tokenizer(model, folder, template, bos, stops):
    model.add_special_tokens(["<s>", "</s>", *sorted(set(MARKUP.findall(template or "")))])
    if bos:
        model.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", model.token_to_id("<s>"))]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    stop_ids = {"eos_token_id": [model.token_to_id(stop) for stop in ("</s>", *stops)]}
    (Path(folder) / "generation_config.json").write_text(json.dumps(stop_ids))
    return tokenizer


def target_texts(tokenizer, row):
    """The text of each run of targets."""
    runs = [[]]
    for token, label in zip(row["input_ids"], row["labels"], strict=True):
        assert label in (token, -100)
        if label == token:
            runs[-1].append(token)
        else:
            runs.append([])
    return [tokenizer.decode(run) for run in runs if run]
