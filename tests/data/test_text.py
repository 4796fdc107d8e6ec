import bz2
import codecs
import gzip
import json
import lzma
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import raytrain as rt
from raytrain.data.cache import cached_arrays
from raytrain.data.corpus import texts as text_module
from raytrain.data.files import local_file
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import StorageError

TEXT = "Größe matters.\n\nA second line, 第二.\nThe end.\n"
RECORDS = "".join(
    json.dumps({"text": line}, ensure_ascii=False) + "\n" for line in TEXT.splitlines(True)
)
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "unmarked utf-16": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="my data [1].txt"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def words(tmp_path_factory):
    """A tokenizer's folder: <s> is 1, </s> is 2, and the words "a" to "d" are 3 to 6."""
    vocabulary = {word: i for i, word in enumerate(["?", "<s>", "</s>", *"abcd"])}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
    }
    folder = tmp_path_factory.mktemp("tokenizer")
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return folder


def column(source, name="tokens"):
    return [example[name].tolist() for example in source]


def text_of(source):
    return source.tokenizer.decode(np.ravel(column(source)))


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize(("kind", "content"), [("TextSource", TEXT), ("JsonLinesSource", RECORDS)])
def test_files_read_the_same_however_they_were_saved(write, kind, content, form):
    assert text_of(getattr(rt, kind)(write(SAVED[form](content)), len(TEXT.encode()))) == TEXT


def test_json_lines_may_have_blank_lines_inner_marks_and_half_emoji(write):
    path = write('\n  {"text": "a\u2028b"}  \n \t\n\ufeff{"text": "c\\ud83d"}\n{"text": ""}\n\n')
    assert text_of(rt.JsonLinesSource(path, 11)) == "a\u2028b\nc\ufffd\n"


def test_folders_patterns_and_lists(write, tmp_path):
    a, b = write("a", "a.txt"), write("b\n", "sub/b.md")
    write("c", "sub/c.txt"), write("", "empty.txt"), write(b"\0\1", ".DS_Store")
    assert text_of(rt.TextSource(tmp_path, 2)) == "a\nb\nc\n"
    assert text_of(rt.TextSource(f"{tmp_path}/**/*.txt", 2)) == "a\nc\n"
    assert text_of(rt.TextSource([b, a, b], 2)) == "b\na\n"


def test_another_encoding_is_read_when_named(write):
    path = write("one\ncafé\n".encode("cp1252"))
    with pytest.raises(rt.ConfigError, match=r"line 2, is not valid utf-8.*encoding="):
        rt.TextSource(path, 2)
    assert text_of(rt.TextSource(path, 2, encoding="cp1252")) == "one\ncafé\n"


def test_a_named_encoding_wins_over_what_looks_like_a_byte_order_mark(write):
    path = write("ÿþone\n".encode("cp1252"))
    assert text_of(rt.TextSource(path, 2, encoding="cp1252")) == "ÿþone\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_mark_in_the_named_encoding_is_not_text(write, encoding):
    path = write("\ufeffone\n".encode(encoding))
    assert text_of(rt.TextSource(path, 2, encoding=encoding)) == "one\n"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("ab", {}, "only 3 tokens"),
        (b"\x89PNG\0\0\0\rIHDR", {}, "not text"),
        (gzip.compress(TEXT.encode())[:-9], {}, "cut short"),
        (TEXT, {"length": 1}, "at least 2"),
        (TEXT, {"encoding": "klingon"}, "unknown"),
        (TEXT, {"split": "val"}, "'train', 'validation'"),
        (TEXT, {"validation_fraction": 10}, "at most 0.5"),
        ("abcd", {"split": "train"}, "cannot be split"),
        (TEXT, {"tokenizer": "/no/such/folder"}, "neither a folder"),
        (TEXT, {"paths": "memory://texts/a.txt"}, "found no file"),
        (TEXT, {"paths": []}, "list of paths"),
    ],
)
def test_bad_text(write, content, options, message):
    with pytest.raises(rt.ConfigError, match=message):
        rt.TextSource(**{"paths": write(content), "length": 4, **options})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "is empty"),
        ('{"text": "a"}\n\n{"text": "b', "line 3, is not valid JSON"),
        ('{"text": "a"}\n[{"text": "a"}]', "line 2, holds a list"),
        ('{"Text": "a"}', "Did you mean 'Text'"),
        ('{"text": null}', "must be a string, not null"),
        ('{"prompt": "a", "completion": "b"}\n{"prompt": "a"}', "line 2, has no field"),
        ('{"prompt": "a", "answer": "b"}', "has no field 'completion'"),
        ('{"prompt": "too long", "completion": "b"}', "Raise length"),
    ],
)
def test_bad_json_lines(write, content, message):
    with pytest.raises(rt.ConfigError, match=message):
        rt.JsonLinesSource(write(content), 4)


def test_prompts_and_padding_are_masked(write):
    pairs = [("ab", "c"), ("far too long", "x"), ("a", "bcdefgh")]
    path = write([{"q": q, "a": a} for q, a in pairs])
    source = rt.JsonLinesSource(path, 6, prompt_field="q", completion_field="a")
    assert text_of(source) == "abc\n\0\0abcdef"
    assert column(source, "loss_mask") == [[0, 0, 1, 1, 0, 0], [0, 1, 1, 1, 1, 1]]


def test_packed_pairs_are_segments(write, words):
    pairs = [("a", " b"), ("c ", "d"), ("a a", " b")]
    path = write([{"prompt": p, "completion": c} for p, c in pairs])
    source = rt.JsonLinesSource(path, 9, words, pack=True)
    assert column(source) == [[1, 3, 4, 2, 1, 5, 6, 2, 0], [1, 3, 3, 4, 2, 0, 0, 0, 0]]
    assert column(source, "segment_ids") == [[1] * 4 + [2] * 4 + [0], [1] * 5 + [0] * 4]
    assert column(source, "loss_mask")[0] == [0, 0, 1, 1, 0, 0, 1, 1, 0]


def test_a_tokenizer_marks_documents_and_chunks_cut_no_word(write, words, monkeypatch):
    monkeypatch.setattr(text_module, "_CHUNK", 8)
    source = rt.TextSource([write("a  dd b\nc " * 40), write("d", "2.txt")], 165, words)
    assert column(source) == [[1, *[3, 0, 4, 5] * 40, 2, 1, 6, 2]]
    assert source.vocab_size == 7


def test_reopening_reads_neither_the_text_nor_the_tokenizer(write, words, monkeypatch):
    path = write("a b c d")
    expected = column(rt.TextSource(path, 2, words))
    monkeypatch.delattr(text_module, "open_text")
    monkeypatch.delattr(Tokenizer, "_loaded")
    source = rt.TextSource(path, 2, words)
    assert (column(source), source.vocab_size) == (expected, 7)


def test_an_edited_file_replaces_its_cache_but_not_an_open_source(write, cache):
    old = rt.TextSource(write("old\n"), 4)
    path = write("new\n")
    os.utime(path, (0, 0))
    assert (text_of(rt.TextSource(path, 4)), text_of(old)) == ("new\n", "old\n")
    assert len(list(cache.glob("*/tokens"))) == 1


@pytest.mark.parametrize("name", ["tokens", "index.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 2)])
def test_a_damaged_or_unfinished_cache_is_rebuilt(write, cache, name, damage):
    path = write("text\n")
    rt.TextSource(path, 5)
    damage(*cache.glob(f"*/{name}"))
    assert text_of(rt.TextSource(path, 5)) == "text\n"


def test_hosts_on_one_machine_build_the_cache_once(write):
    files, builds = [local_file(str(write("x")))], []

    def build(writer):
        builds.append(1)
        for number in range(1000):
            writer.append("values", np.array([number]))
        return {}

    with ThreadPoolExecutor(4) as pool:
        opened = list(pool.map(lambda _: cached_arrays(files, None, build), range(4)))
    assert builds == [1]
    assert all(arrays["values"].tolist() == list(range(1000)) for arrays, _ in opened)


def test_an_unusable_cache_folder_names_the_setting(write, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_CACHE", str(write("a file")))
    with pytest.raises(StorageError, match="RAYTRAIN_CACHE"):
        rt.TextSource(write("text", "other.txt"), 2)


def test_the_standard_library_is_a_corpus():
    files = rt.python_source_files()
    assert json.__file__ in files and np.__file__ not in files
    assert files == sorted(files) and not [path for path in files if "/test/" in path]
    assert len(rt.TextSource(files, 1000)) > 5000


@pytest.mark.external
def test_a_tokenizer_from_the_hub(write):
    source = rt.TextSource(write("Hello world"), 3, "openai-community/gpt2")
    assert (column(source), source.vocab_size) == ([[15496, 995, 50256]], 50257)
