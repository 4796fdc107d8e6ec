"""What `raytrain tokenize` writes and `TokenSource` reads of it. The parts run in this process."""

import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest

import raytrain as rt
from raytrain.data.corpus import encoder, texts
from raytrain.data.token_shards.folder import FORMAT
from raytrain.errors import StorageError
from raytrain.storage.location import Location
from raytrain.tokenizing import plan, worker
from tests.data.corpora import (
    contents,
    documents,
    in_this_process,
    json_lines,
    parquet,
    predicted_texts,
    text_of,
    tokenize,
    whole,
    write_tokenizer,
    zstd,
)

DOCUMENTS = [f"doc {n} " + "xyz" * (n % 7) for n in range(240)]
RECORDS = [{"text": text} for text in DOCUMENTS]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_PART", 512)
    monkeypatch.setattr(plan, "_FILE_COST", 1)
    monkeypatch.setattr(encoder, "_BATCH_TEXTS", 8)


@pytest.fixture
def corpus(save, tmp_path):
    save("in/a.jsonl", json_lines(RECORDS[:80]))
    save("in/b.parquet", parquet(RECORDS[80:160], row_group_size=10, compression="none"))
    save("in/c.jsonl.zst", zstd(json_lines(RECORDS[160:])))
    return tmp_path / "in"


@pytest.mark.parametrize("is_bytes", [True, False])
def test_examples_run_across_shards_and_equal_those_of_the_files(
    corpus, tmp_path, tokenizer, is_bytes
):
    name, out = None if is_bytes else tokenizer, tmp_path / "out"
    manifest = tokenize(corpus, out, name, shard_tokens=200)
    assert len(manifest["train"]["shards"]) > len(list((out / "receipts").iterdir())) > 5
    assert documents(out) == DOCUMENTS and manifest["train"]["documents"] == 240
    ours, theirs = rt.TokenSource(out, 37, segments=True), rt.RecordSource(corpus, 37, name)
    np.testing.assert_array_equal(whole(ours)["tokens"], whole(theirs)["tokens"])
    assert ours.vocab_size == theirs.vocab_size
    ended = whole(ours)["tokens"][:, :-1] == (10 if is_bytes else 2)
    np.testing.assert_array_equal(np.diff(whole(ours)["segment_ids"]), ended)
    assert (whole(ours)["segment_ids"][:, 0] == 1).all()
    assert np.load(out / "train-000000-000.npy").dtype == manifest["dtype"] == "uint8"


def test_a_text_file_is_one_document_however_long(save, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(texts, "_CHUNK", 16)
    paths = [save("a.txt", long := "some more words " * 99), save("e.txt", ""), save("b.md", "{b}")]
    manifest = tokenize(paths, out := tmp_path / "out", tokenizer, shard_tokens=100)
    assert documents(out) == [long, "{b}"] and len(manifest["train"]["shards"]) > 5
    assert text_of(rt.TokenSource(out, 9)) == text_of(rt.TextSource(paths, 9, tokenizer))


def test_documents_are_held_out_whole_and_with_their_copies(corpus, save, tmp_path):
    save("in/d.jsonl", json_lines(RECORDS))
    tokenize(corpus, out := tmp_path / "out", validation_fraction=0.2)
    train, held = documents(out, "train"), documents(out, "validation")
    assert sorted(train + held) == sorted(DOCUMENTS * 2) and not set(train) & set(held)
    assert 60 < len(held) < 140 and documents(out) == train
    with pytest.raises(rt.ConfigError, match=r"holds out 0\.2 already"):
        rt.TokenSource(out, 8, split="train", validation_fraction=0.01)


def test_a_folder_that_holds_out_nothing_is_split_by_example(corpus, tmp_path):
    tokenize(corpus, out := tmp_path / "out")
    train, held = (len(rt.TokenSource(out, 8, split=side)) for side in ("train", "validation"))
    assert train + held == len(rt.TokenSource(out, 8)) and 4 <= held <= 6


def test_conversations_keep_their_mask(save, tmp_path, tokenizer):
    turns = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": a}] for a in "xyz"]
    path = save("a.jsonl", json_lines({"messages": each} for each in [*turns, turns[0][:1]]))
    manifest = tokenize(path, out := tmp_path / "out", tokenizer)
    source = rt.TokenSource(out, manifest["train"]["tokens"], segments=True)
    assert predicted_texts(source) == [f"{answer}<|im_end|>" for answer in "xyz"]
    assert source[0]["segment_ids"].max() == 3 and manifest["train"]["predicted"] == 6
    assert "Of 4 conversations, 1 were left out" in source.describe_counts()
    masks = whole(rt.TokenSource(out, 5))["loss_mask"].ravel()
    np.testing.assert_array_equal(masks, source[0]["loss_mask"][: len(masks)])


def test_a_kill_at_any_write_costs_only_what_was_unfinished(corpus, tmp_path, monkeypatch):
    options = {"shard_tokens": 600, "validation_fraction": 0.2}
    tokenize(corpus, tmp_path / "whole", **options)
    expected, write, written = contents(tmp_path / "whole"), Location.write_bytes, []
    out = f"memory://{uuid.uuid4().hex}"

    def dying(location, data):
        if len(written) == limit:
            raise KeyboardInterrupt
        write(location, data)
        written.append(location.name)

    def backwards(make, parts):
        return in_this_process(make, parts[::-1])

    monkeypatch.setattr(Location, "write_bytes", dying)
    limit = -1
    tokenize(corpus, out, **options)
    for limit in range(1, total := len(written), 2):
        Location(out).delete(), written.clear()
        with pytest.raises(KeyboardInterrupt):
            tokenize(corpus, out, **options)
        with pytest.raises(rt.ConfigError, match="is unfinished"):
            rt.TokenSource(out, 8)
        limit = -1
        tokenize(corpus, out, run=backwards, **options)
        assert contents(out) == expected and len(written) <= total + 4


def test_the_same_command_leaves_a_finished_folder_alone_and_mends_a_damaged_one(corpus, tmp_path):
    tokenize(corpus, out := tmp_path / "out")
    expected, stamps = contents(out), {p: p.stat().st_mtime_ns for p in out.rglob("*.*")}
    tokenize(corpus, out, run=None)
    assert stamps == {p: p.stat().st_mtime_ns for p in out.rglob("*.*")}
    (out / "train-000001-000.npy").write_bytes(b"cut"), (out / "train-000002-000.marks").unlink()
    with pytest.raises(rt.ConfigError, match=r"000001-000\.npy is 3 bytes long"):
        rt.TokenSource(out, 8)
    tokenize(corpus, out)
    assert contents(out) == expected
    assert stamps[first := out / "train-000000-000.npy"] == first.stat().st_mtime_ns


def test_a_bad_record_is_named_and_its_mended_file_is_all_that_is_redone(corpus, save, tmp_path):
    save("in/d.jsonl", json_lines([*RECORDS[:90], {"text": 5}, *RECORDS[:9]]))
    with pytest.raises(rt.ConfigError, match=r"(?s)d\.jsonl, line 91: .*is kept"):
        tokenize(corpus, out := tmp_path / "out")
    stamp = (first := out / "train-000000-000.npy").stat().st_mtime_ns
    save("in/d.jsonl", json_lines(RECORDS[:3]))
    tokenize(corpus, out), tokenize(corpus, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh") and first.stat().st_mtime_ns == stamp


def test_nothing_is_written_over(corpus, save, tmp_path, tokenizer):
    tokenize(corpus, out := tmp_path / "out")
    before = contents(tmp_path)
    for paths, folder, options, message in [
        (corpus, out, {"tokenizer": tokenizer}, r"other settings \(tokenizer\)"),
        (corpus, out, {"validation_fraction": 0.1}, "other settings"),
        (corpus / "a.jsonl", out, {}, r"b\.parquet is not in both"),
        (sorted(corpus.iterdir(), reverse=True), out, {}, "another order"),
        (corpus, tmp_path, {}, "found no file|inputs are in"),
        (out / "manifest.json", corpus, {"options": texts.ReadOptions("text")}, "other files"),
        (corpus, out / "manifest.json", {}, "is a file"),
        (corpus, tmp_path / "new", {"text_field": "txt"}, "Did you mean 'text'"),
        (corpus, tmp_path / "new", {"validation_fraction": 5}, "0 to 0.5"),
    ]:
        with pytest.raises(rt.ConfigError, match=message):
            tokenize(paths, folder, **options)
    assert contents(tmp_path) == before
    save("in/a.jsonl", json_lines(RECORDS[:80]).replace(b"doc", b"DOC"))
    with pytest.raises(rt.ConfigError, match=r"a\.jsonl has changed"):
        tokenize(corpus, out)


def test_the_output_may_be_inside_the_input_folder(corpus):
    assert tokenize(corpus, corpus / "tokens") == tokenize(corpus, corpus / "tokens")


def test_shards_that_a_worker_kept_to_itself_are_missed(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "write_shard", lambda *arguments: None)
    with pytest.raises(StorageError, match="Do all nodes share the folder"):
        tokenize(corpus, tmp_path / "out")


def test_what_contradicts_a_folder_is_refused(corpus, save, tmp_path, tokenizer):
    tokenize(corpus, out := tmp_path / "all/out", tokenizer)
    tokenize(corpus, tmp_path / "all/again", tokenizer)
    assert len(rt.TokenSource(tmp_path / "all", 8)) == 2 * len(rt.TokenSource(out, 8))
    tokenize(corpus, tmp_path / "bytes")
    other = write_tokenizer(tmp_path / "other", reverse=True)
    for paths, options, message in [
        (out, {"dtype": "uint16"}, "holds uint8"),
        (out, {"tokenizer": other}, "which differs from"),
        ([out, tmp_path / "bytes"], {}, "was tokenized with bytes"),
        (f"{out}/*.npy", {}, "Name the folder itself"),
        ([out, save("a.bin", bytes(99))], {}, "a source of its own"),
    ]:
        with pytest.raises(rt.ConfigError, match=message):
            rt.TokenSource(paths, 8, **options)
    manifest = json.loads((out / "manifest.json").read_text())
    for content, message in [
        ("{", "damaged"),
        (json.dumps({**manifest, "train": {}}), "damaged"),
        (json.dumps({**manifest, "format": FORMAT + 1}), "Upgrade raytrain"),
    ]:
        (out / "manifest.json").write_text(content)
        with pytest.raises(rt.ConfigError, match=message):
            rt.TokenSource(out, 8)


def test_a_folder_needs_neither_its_inputs_nor_its_tokenizer(corpus, tmp_path):
    tokenize(corpus, tmp_path / "out", folder := write_tokenizer(tmp_path / "mine"))
    shutil.rmtree(corpus), shutil.rmtree(folder)
    (moved := Location(f"memory://{uuid.uuid4().hex}")).upload(tmp_path / "out")
    assert documents(moved.url) == DOCUMENTS


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_folder_opens(version):
    """Never rewrite one: add a folder for each new format."""
    folder = Path(__file__).parents[1] / f"fixtures/tokens-{version}"
    assert documents(folder, "train") == ["2+2=4", "4+4=8"]
    assert documents(folder, "validation") == ["1+1=2", "3+3=6"]
    assert predicted_texts(rt.TokenSource(folder, 12)) == ["4\n", "8\n"]
