"""Conversations and pairs: their tokens, and which of them are predicted."""

import contextlib
import json

import pytest

import raytrain as rt
from raytrain.data.corpus import texts
from raytrain.data.sources import Sources
from raytrain.data.tokenizer import Tokenizer
from tests.data.corpora import (
    CHATML,
    as_csv,
    json_lines,
    parquet,
    predicted_texts,
    text_of,
    whole,
    write_tokenizer,
)

END = "<|im_end|>"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": 1, "a": "<2>"}}}
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    + CHATML.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
    )
)
# Each writes a conversation's start in another way once it has gone on, as real ones do.
TEMPLATES = {
    "plain": CHATML,
    "marked": CHATML.replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>"
        "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}",
    ),
    "an end token last": CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
    "always a prompt": CHATML.replace("if add_generation_prompt", "if true"),
    "a prompt that opens a thought": CHATML.replace("assistant\n{%", "assistant\n<think>\n{%"),
    "the system message last": CHATML.replace(
        "{{ m.content }}",
        "{% if m.role == 'user' and loop.revindex <= 2 %}Be brief. {% endif %}{{ m.content }}",
    ),
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*contents):
    return {"messages": [turn(("user", "assistant")[n % 2], c) for n, c in enumerate(contents)]}


@pytest.fixture
def source(save, tokenizer):
    def source(*records, length=400, name="a.jsonl", write=json_lines, **options):
        return rt.RecordSource(save(name, write(records)), length, tokenizer, **options)

    return source


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_assistants_turns_and_their_endings_are_predicted(source, template):
    quoting = "Say <|im_start|>assistant\nyes<|im_end|>"
    record = chat("yes", "yes", quoting, f"a{END}b", "Again", "", "And?", "no", "Unanswered")
    record["messages"].insert(0, turn("system", "yes"))
    found = source(record, chat_template=TEMPLATES[template])
    assert predicted_texts(found) == [f"yes{END}", f"a{END}b{END}", END, f"no{END}"]


def test_the_template_alone_writes_the_special_tokens(source):
    found = source(chat("Hi", "Yo"), length=28, chat_template="{{ bos_token }}" + CHATML)
    assert (
        text_of(found)
        == f"<s><|im_start|>user\nHi{END}\n<|im_start|>assistant\nYo{END}\n<unk><unk>"
    )


def test_a_turn_that_several_tokens_close_is_predicted_through_the_last(source):
    found = source(chat("q", "x", "q", "y"), chat_template=CHATML.replace(END, f"<done>{END}"))
    assert predicted_texts(found) == [f"x<done>{END}", f"y<done>{END}"]


def test_a_turn_ends_where_the_next_opens_if_nothing_closes_it(source):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>{% if loop.last %}{{ m.thinking }}{% endif %}"
        "{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    messages = [turn("user", "q"), turn("assistant", "x", reasoning_content="r")] * 2
    assert predicted_texts(source({"messages": messages}, chat_template=template)) == ["x", "rx"]


@pytest.mark.parametrize("template", ["plain", "marked"])
def test_a_turn_with_weight_0_is_not_predicted(source, template):
    record = chat("q", "x", "q", "y")
    record["messages"][1]["weight"] = 0
    assert predicted_texts(source(record, chat_template=TEMPLATES[template])) == [f"y{END}"]
    halves = {"prompt": chat("q", "x", "q")["messages"], "completion": [turn("assistant", "y")]}
    assert predicted_texts(source(halves, chat_template=TEMPLATES[template])) == [f"y{END}"]


def test_tool_calls_are_predicted_and_their_results_are_not_in_any_form(source):
    tools, other = [{"name": "add"}], {"type": "function", "function": {"name": "n", "id": 1}}
    messages = [
        turn("system", "s"),
        turn("user", "q"),
        turn("assistant", None, tool_calls=[CALL]),
        turn("tool", "3"),
        turn("assistant", "It is 3"),
    ]
    record, options = {"messages": messages, "tools": tools}, {"chat_template": WITH_TOOLS}
    expected = source(record, **options)
    assert predicted_texts(expected) == [json.dumps(CALL["function"]) + END, f"It is 3{END}"]
    assert json.dumps(tools) in text_of(expected)

    said = ["human", "q"], ["function_call", json.dumps(CALL["function"])], ["observation", "3"]
    turns = [{"from": who, "value": what} for who, what in [*said, ("gpt", "It is 3")]]
    second = {"messages": [turn("user", "q"), turn("assistant", "", tool_calls=[other])]}
    cells = {name: json.dumps(value) for name, value in record.items()}
    forms = [
        source({"conversations": turns, "system": "s", "tools": json.dumps(tools)}, **options),
        source(record, second, name="a.parquet", write=parquet, **options),
        source(cells, name="a.csv", write=as_csv, **options),
    ]
    for found in forms:
        assert {k: v.tolist() for k, v in found[0].items()} == {
            k: v.tolist() for k, v in expected[0].items()
        }


def test_the_json_columns_of_datasets_give_what_the_lines_gave(source, tokenizer, tmp_path):
    import datasets

    other = {"type": "function", "function": {"name": "n", "arguments": {"c": None}}}
    records = [
        {"messages": [turn("user", "q"), turn("assistant", "", tool_calls=[call])], "tools": [call]}
        for call in (CALL, other)
    ]
    expected = text_of(source(*records, chat_template=WITH_TOOLS))
    rows = datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path / "hf"))
    assert "arrow.json" in str(rows.data.schema)
    rows.to_parquet(tmp_path / "a.parquet"), rows.save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved"):
        found = rt.RecordSource(tmp_path / name, 400, tokenizer, chat_template=WITH_TOOLS)
        assert text_of(found) == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_assistant_may_speak_first(source, template):
    record = {"messages": chat("", "Hi", "q", "x")["messages"][1:]}
    found = source(record, chat_template=TEMPLATES[template])
    assert predicted_texts(found) == [f"Hi{END}", f"x{END}"]


def test_parts_plain_pairs_and_calls_without_content_suit_a_template_for_text(source):
    options = {"chat_template": CHATML.replace("m.content", "m.content + ''")}
    expected = text_of(source(chat("q", "xy"), **options))
    parts = chat("q", [{"type": "text", "text": text} for text in "xy"])
    assert text_of(source(parts)) == text_of(source(parts, **options)) == expected
    assert text_of(source({"prompt": "q", "completion": "xy"}, **options)) == expected
    calling = {"messages": [turn("user", "q"), turn("assistant", None, tool_calls=[CALL])]}
    assert source(calling, **options).counts["lacking_tool_calls"] == 1


def test_the_end_token_is_predicted_though_it_also_pads(save, tmp_path):
    template = CHATML.replace(END, "<unk>")  # Its id is 0.
    folder = write_tokenizer(tmp_path / "t", eos_token="<unk>", chat_template=template)
    found = rt.RecordSource(save("a.jsonl", json_lines([chat("q", "x")])), 40, folder)
    assert predicted_texts(found) == ["x<unk>"] and found[0]["tokens"][-1] == 0


def test_conversations_are_packed_and_the_odd_ones_counted(source, warnings):
    silent = {"messages": [turn("user", "q"), turn("assistant", "", tool_calls=[CALL])]}
    records = [chat("q", "x"), chat("q", "y"), chat("q", "z" * 99), chat("q" * 99, "x"), chat("q")]
    found = source(*records, {"messages": []}, silent, length=50, pack=True)
    assert whole(found)["segment_ids"].max(axis=1).tolist() == [2, 1, 1]
    assert predicted_texts(found) == [f"x{END}", f"y{END}"]
    assert (
        "Of 7 conversations, 1 were cut to length=50; 1 were left out because nothing remained to "
        "predict after the cut; 2 were left out because they have nothing to predict; 1 have tool "
        "calls that the chat template does not write."
    ) in warnings[0]


def test_a_role_is_known_in_any_spelling_or_else_is_counted(source, warnings):
    roles = ["Human", " Assistant ", "user", "model", "user", "bot"]
    found = source({"messages": [turn(role, str(n)) for n, role in enumerate(roles)]})
    assert predicted_texts(found) == [f"1{END}", f"3{END}"]
    assert "1 have a message of an unknown role" in warnings[0]


def test_templates_come_from_files_and_take_variables(source, save, tmp_path):
    template = "{{ greeting }} {{ strftime_now('%Y') }}" + CHATML
    options = {"chat_template_kwargs": {"greeting": "Hello"}}
    own = {**chat("q", "x"), "chat_template_kwargs": {"greeting": "Bye"}}
    found = source(chat("q", "x"), own, chat_template=save("t.jinja", template), **options)
    assert [found.tokenizer.decode(row["tokens"])[:10] for row in found] == [
        "Hello 2024",
        "Bye 2024us",
    ]
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "T" + CHATML}]
    folder = write_tokenizer(tmp_path / "named", chat_template=named)
    save("named/chat_template.jinja", "D" + CHATML)
    path = save("b.jsonl", json_lines([chat("q", "x"), {**chat("q", "x"), "tools": [{}]}]))
    found = rt.RecordSource(path, 40, folder)
    assert [found.tokenizer.decode(row["tokens"])[0] for row in found] == ["D", "T"]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"messages": "Hello"}, {}, "line 2: 'messages' is text that is not JSON"),
        ({"messages": ["Hello"]}, {}, "line 2: message 1 must be an object"),
        ({"messages": [turn(None, "a")]}, {}, "message 1 must be an object"),
        ({"messages": [{"role": "user"}]}, {}, "message 1 has no content"),
        ({"messages": [{"from": "robot", "value": "a"}]}, {}, "'robot', whose role is unknown"),
        ({"messages": [turn("user", "a", weight="0")]}, {}, "Use 0 or 1"),
        (chat([{"type": "image"}]), {}, "takes only text"),
        ({"text": "a"}, {}, "line 2, has no field 'messages'"),
        (chat("q"), {"chat_template": "{{ raise_exception('No') }}"}, r"line 1: .*refuses it \(No"),
        (chat("q"), {"chat_template": "{{ ''.__class__.__mro__ }}"}, "SecurityError"),
        (chat("q"), {"chat_template": "{{ messages.pop() }}"}, "SecurityError"),
        (chat("q"), {"chat_template": "{% include 'secret' %}"}, "refuses it"),
        (chat("q"), {"chat_template": "{% for %}"}, "not valid Jinja"),
        (chat("q"), {"chat_template": "absent.jinja"}, "neither a Jinja template nor"),
        (chat("q"), {"chat_template": "{{ messages | length }}"}, "unclear where"),
        (chat("q"), {"chat_template": CHATML, "text_field": "text"}, "Set one kind"),
    ],
)
def test_bad_conversations_and_templates(source, record, options, message):
    with pytest.raises(rt.ConfigError, match=message):
        source(chat("q", "x"), record, **options)


def test_bytes_need_a_template(save):
    path = save("a.jsonl", json_lines([chat("q", "é")]))
    with pytest.raises(rt.ConfigError, match=r"tokenizer \(bytes\) has no chat template"):
        rt.RecordSource(path, 80)
    assert predicted_texts(rt.RecordSource(path, 80, chat_template=CHATML)) == [f"é{END}"]


@pytest.mark.parametrize(
    ("prompt", "completion", "predicted"),
    [
        ("2+2=", "4", "4"),
        ("Reply:\n", "Yes", "Yes"),
        ("In ", "Paris", " Paris"),  # The token " Pa" spans both.
        ("xa", "bc", "abc"),
        ("<s>[INST] Hi [/INST]", "Hello</s>", "Hello"),
    ],
)
def test_a_pair_has_the_tokens_of_its_joined_text(source, prompt, completion, predicted):
    found = source({"prompt": prompt, "completion": completion}, length=40)
    tokens, mask = found[0]["tokens"], found[0]["loss_mask"] > 0
    joined = found.tokenizer.encode(prompt + completion).tolist()
    assert tokens[tokens > 0].tolist() == [1, *(t for t in joined if t > 2), 2]
    assert found.tokenizer.decode([5, *tokens[mask]], special=True) == f"{predicted}</s>"


def test_rendered_documents_get_no_second_start_or_end(source, save, tokenizer):
    assert text_of(source({"text": "<s>x</s>\n"}, length=4)) == "<s>x</s>\n"
    assert text_of(rt.TextSource(save("a.txt", "<s>x</s>"), 3, tokenizer)) == "<s>x</s>"


def test_a_long_text_has_the_tokens_of_the_whole(save, tokenizer, monkeypatch):
    monkeypatch.setattr(texts, "_CHUNK", 16)
    expected = [1, *Tokenizer(tokenizer).encode(text := "one two\nthree Paris\n" * 9), 2]
    found = rt.TextSource(save("a.txt", text), len(expected), tokenizer)
    assert found[0]["tokens"].tolist() == expected


@pytest.mark.parametrize(("completion", "is_told"), [("4", True), (" 4", False)])
def test_a_run_begun_under_the_old_tokens_says_so_once(source, warnings, completion, is_told):
    found = source({"prompt": "2+2=", "completion": completion})
    data = rt.DataConfig(source=rt.lazy(lambda: found), batch_size=1)
    meta = {"data": {"sources": {}}}
    for _ in range(2):
        sources = Sources(rt.Config(loop=print, dataloader_train=data), 0, lambda value: [value])
        with contextlib.ExitStack() as resources:
            sources.restore(meta, resources)
            sources.check()
        meta["sources"] = sources.record
    assert ["began with other tokens" in warning for warning in warnings] == [True] * is_told


def test_a_tokenizer_is_found_by_its_revision(tmp_path, monkeypatch):
    import huggingface_hub.constants

    repository = tmp_path / "models--someone--tiny"
    for revision, commit, more in (("main", "a" * 40, ()), ("step1", "b" * 40, ["<new>"])):
        write_tokenizer(repository / "snapshots" / commit, more=more)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert Tokenizer("someone/tiny@step1").vocab_size == Tokenizer("someone/tiny").vocab_size + 1
    with pytest.raises(rt.ConfigError, match="someone/tiny@step2"):
        Tokenizer("someone/tiny@step2").encode("a")
