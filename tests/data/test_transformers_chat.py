"""Agreement with `transformers` on real chat templates, which the package `trl` carries."""

import importlib.util
import re
import types
from pathlib import Path

import pytest

import raytrain as rt
from raytrain.data.chat.template import TODAY
from raytrain.data.corpus.encoder import Encoder
from raytrain.data.corpus.reader import Piece
from raytrain.data.corpus.recipe import CHAT, Recipe
from raytrain.data.corpus.record import ReadOptions
from raytrain.data.corpus.texts import TextReader
from raytrain.data.files import local_file
from raytrain.data.tokenizer import Tokenizer
from tests.data.corpora import json_lines, predicted_texts

pytestmark = pytest.mark.external
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []


def conversation(*turns, **more):
    roles = {"S": "system", "U": "user", "A": "assistant", "T": "tool"}
    rows = [turn if isinstance(turn, dict) else {"content": turn} for turn in turns]
    return {
        "messages": [{"role": roles[row["content"].strip()[:1] or "A"], **row} for row in rows],
        **more,
    }


CALL = {"name": "weather", "arguments": {"city": "ANSWER Köln"}}
CALLING = {"content": "", "tool_calls": [{"id": "a" * 9, "type": "function", "function": CALL}]}
RESULT = {"content": "TOOL says 3", "name": "weather", "tool_call_id": "a" * 9}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "d", "parameters": CITY}}
THINKING = {"content": "ANSWER 2", "reasoning_content": "Hm."}
CONVERSATIONS = [
    conversation("USER 12345 😀", "ANSWER 第二", "USER again", " ANSWER\n", "USER", "ANSWER."),
    conversation("SYSTEM", "USER", "ANSWER", "USER 2", "ANSWER 2", "USER last"),
    conversation("USER", THINKING, "USER 2", THINKING),
    conversation("USER", CALLING, RESULT, THINKING, "USER 2", "ANSWER", tools=[TOOL]),
]


@pytest.fixture(scope="module")
def tokenizers():
    import transformers

    # Not AutoTokenizer: for this model, version 5 leaves out a step of its tokenizer.json.
    return Tokenizer(MODEL), transformers.PreTrainedTokenizerFast.from_pretrained(MODEL)


def test_the_models_own_template(save):
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(MODEL)
    source = rt.RecordSource(save("a.jsonl", json_lines(CONVERSATIONS)), 128, MODEL)
    for example, record in zip(source, CONVERSATIONS, strict=True):
        expected = theirs.apply_chat_template(record["messages"], return_dict=True)["input_ids"]
        assert example["tokens"].tolist() == expected + [0] * (128 - len(expected))
    assert predicted_texts(source, 1) == ["ANSWER<|im_end|>", "ANSWER 2<|im_end|>"]


def test_the_families_are_among_the_templates():
    wanted = {"llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "gemma", "gemma3"}
    assert wanted | {f"{name}_training" for name in wanted} <= {path.stem for path in TEMPLATES}


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_tokens_and_masks_agree(path, tokenizers, save, monkeypatch):
    clock = types.SimpleNamespace(now=lambda: TODAY)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    (ours, theirs), template = tokenizers, path.read_text()
    is_marked = bool(re.search(r"\{%-?\s*generation", template))
    reader = TextReader(Recipe(CHAT, ("messages",), template), ReadOptions(), ours)
    for record in CONVERSATIONS:
        texts = reader.read(Piece(local_file(str(save("a.jsonl", json_lines([record]))))))
        try:
            expected = theirs.apply_chat_template(
                record["messages"],
                tools=record.get("tools"),
                chat_template=template,
                return_dict=True,
                return_assistant_tokens_mask=is_marked,
            )
        except Exception:  # Such as of a system message, by Gemma's first template.
            with pytest.raises(rt.ConfigError, match="refuses it"):
                next(texts)
            continue
        (encoded,) = Encoder(ours, CHAT).encode([text := next(texts)])
        assert encoded.tokens.tolist() == expected["input_ids"]
        if is_marked:
            assert encoded.predicted.tolist() == expected["assistant_masks"]
        else:
            said = ours.decode(encoded.tokens[encoded.predicted], special=True)
            assert not re.search("SYSTEM|USER|TOOL says", said)
            assert said.count("ANSWER") == text.text.count("ANSWER")
