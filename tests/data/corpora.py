"""Writes corpora and small tokenizers, and tokenizes without Ray."""

import bz2
import csv
import dataclasses
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

import raytrain as rt
from raytrain.storage.location import Location
from raytrain.tokenizing import command

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
MERGES = ["▁ P", "▁P a", "a b", "b c"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder, *, reverse=False, more=(), **settings):
    """Laid out as Llama 2's, which puts a space first. Most tokens are one character."""
    letters = ["▁", "\n", *map(chr, range(33, 127)), *(m.replace(" ", "") for m in MERGES)]
    pieces = [*SPECIAL, *(reversed(letters) if reverse else letters), *more]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {
        "special": True
    }
    start = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]

    def replace(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": pieces.index(t), "content": t, **flags} for t in (*SPECIAL, *more)],
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": start,
            "pair": [*start, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [replace("▁", " "), {"type": "Fuse"}, strip]},
        "model": {
            "type": "BPE",
            "vocab": {piece: n for n, piece in enumerate(pieces)},
            "merges": MERGES,
            "unk_token": "<unk>",
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHATML, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def as_csv(records, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def _table(write):
    def save(records, **options):
        names = dict.fromkeys(name for record in records for name in record)
        table = pa.table({name: [record.get(name) for record in records] for name in names})
        write(table, sink := io.BytesIO(), **options)
        return sink.getvalue()

    return save


def _write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


parquet, feather = _table(pq.write_table), _table(pyarrow.feather.write_feather)
arrow_stream = _table(_write_stream)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}


def whole(source):
    return source.read_batch(np.arange(len(source)))


def text_of(source):
    return source.tokenizer.decode(whole(source)["tokens"].ravel(), special=True)


def predicted_texts(source, index=0):
    """The runs of an example's tokens that its loss mask marks."""
    example = source[index]
    edges = np.flatnonzero(np.diff(example["loss_mask"], prepend=0, append=0)).reshape(-1, 2)
    return [source.tokenizer.decode(example["tokens"][a:b], special=True) for a, b in edges]


def in_this_process(make, parts):
    worker = make()
    for part in parts:
        yield part, worker(part)


def tokenize(paths, folder, tokenizer=None, *, run=in_this_process, shard_tokens=None, **options):
    job, inputs = command.prepare(paths, folder, tokenizer, **options)
    if shard_tokens:
        job = dataclasses.replace(job, shard_tokens=shard_tokens)
    return command.tokenize(job, inputs, run, lambda line: None)


def contents(folder):
    return {name: (Location(folder) / name).read_bytes() for name in Location(folder).files()}


def documents(folder, split=None):
    """As the segments of one example that is the whole split."""
    manifest = (Location(folder) / "manifest.json").read_json()
    source = rt.TokenSource(
        folder, manifest[split or "train"]["tokens"], segments=True, split=split
    )
    tokens, segments = source[0]["tokens"], source[0]["segment_ids"]
    parts = np.split(tokens, np.flatnonzero(np.diff(segments)) + 1)
    return [source.tokenizer.decode(part).strip("\n") for part in parts]
