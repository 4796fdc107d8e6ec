"""Every format gives the same examples, wherever it is, or a message that names the cause."""

import bz2
import functools
import gzip
import http.server
import json
import lzma
import sys
import threading
import uuid
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raytrain as rt
from raytrain.data.corpus import json_records
from raytrain.data.corpus.reader import Piece, read_records
from raytrain.data.corpus.record import ReadOptions
from raytrain.data.files import local_file
from raytrain.storage.location import Location
from tests.data.corpora import (
    COMPRESSORS,
    arrow_stream,
    as_csv,
    feather,
    json_lines,
    parquet,
    text_of,
    zstd,
)
from tests.peak_memory import run_measured

TEXTS = ['One, "quoted"; größer\nand more\n', "NA\n", "007\n", " 第二\t[x]\n", "The end.\n"]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
WHOLE = "".join(TEXTS)
LINES = json_lines(RECORDS)
FILES = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "lines.csv": LINES,
    "no suffix": LINES,
    "a.json": json.dumps(RECORDS).encode(),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "a.csv": as_csv(RECORDS),
    "excel.csv": b"\xef\xbb\xbfsep=;\r\n" + as_csv(RECORDS, delimiter=";") + b";\r\n\r\n",
    "spaced.csv": b"id, text\n"
    + "".join(f'0, "{t.replace(chr(34), 2 * chr(34))}"\n' for t in TEXTS).encode(),
    "a.tsv": as_csv(RECORDS, delimiter="\t"),
    "one column.CSV": as_csv([{"text": text} for text in TEXTS]),
    "a.parquet": parquet(RECORDS, row_group_size=2),
    "part-0.parquet.gzip": parquet(RECORDS, compression="gzip"),
    "binary.parquet": parquet([{"text": text.encode()} for text in TEXTS]),
    "a.feather": feather(RECORDS),
    "data.arrow": arrow_stream(RECORDS),
    "frames.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0skip" + zstd(LINES[:9]) + zstd(LINES[9:]),
    "padded.jsonl.xz": lzma.compress(LINES[:9]) + bytes(4) + lzma.compress(LINES[9:]) + bytes(4),
    "streams.jsonl.bz2": bz2.compress(LINES[:9]) + bz2.compress(LINES[9:]),
    "a.jsonl.lzma": lzma.compress(LINES, lzma.FORMAT_ALONE),
    "members.jsonl.gz": gzip.compress(LINES[:9]) + gzip.compress(LINES[9:]),
}
FILES |= {
    f"{name}.{suffix}": compress(FILES[name])
    for name in ("a.jsonl", "a.json", "a.csv", "a.parquet", "data.arrow")
    for suffix, compress in COMPRESSORS.items()
}


def read(path, **options):
    return text_of(rt.RecordSource(path, len(WHOLE.encode()), **options))


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_text_on_a_disk_and_at_a_url(save, name):
    (url := Location(f"memory://{uuid.uuid4().hex}") / name).write_bytes(FILES[name])
    assert read(save(name, FILES[name])) == read(url.url) == WHOLE


@pytest.mark.parametrize("name", ["a.parquet", *(f"a.jsonl.{end}" for end in COMPRESSORS)])
def test_a_file_cut_anywhere_is_an_error(save, name):
    check_cuts(save, name, range(1, len(FILES[name]), len(FILES[name]) // 9))


@pytest.mark.parametrize("name", ["a.json", "a.feather", "data.arrow", "a.parquet.zst"])
def test_a_file_without_its_last_bytes_is_an_error(save, name):
    check_cuts(save, name, range(len(FILES[name]) - 12, len(FILES[name])))


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("place", [0, 30])
def test_damage_to_a_later_stream_is_not_taken_for_the_end(save, suffix, place):
    sound = COMPRESSORS[suffix](LINES)
    damaged = sound[:place] + bytes([sound[place] ^ 16]) + sound[place + 1 :]
    with pytest.raises(rt.ConfigError, match=f"a.jsonl.{suffix}"):
        rt.RecordSource(save(f"a.jsonl.{suffix}", sound + damaged + sound), 2)


def test_tabs_without_quoting_do_not_merge_rows(save):
    path = save("a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc"\n')
    with pytest.raises(rt.ConfigError, match="line 2, opens a quote"):
        rt.RecordSource(path, 2)
    assert text_of(rt.RecordSource(path, 8, format="tsv")) == '"a\nb\nc"\n'
    assert text_of(rt.RecordSource(path, 10, format="csv")) == "a\n2\tb\n3\tc\n"


def check_cuts(save, name, sizes):
    for size in sizes:
        with pytest.raises(rt.ConfigError, match=name):
            rt.RecordSource(save(name, FILES[name][:size]), 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "a.json, line 3, is not valid JSON"),
        ("a.json", "[ ]", "is empty"),
        ("a.json", '[{"text": "a"},\n3]', "line 2, holds a int"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', r"line 2.*'\[' is unexpected"),
        ("a.json", '{"data": [{"text": "a"}]}', "no field 'text'. Choose from: data"),
        ("a.json", '{\n "text": "a"\n}', "line 1.*one whole object on each line"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,"c', "line 4, is not valid CSV.*cut short"),
        ("a.csv", "id,text\n1,a\n2", "line 3, has 1 cells"),
        ("a.csv", "text\na, b", "line 2, has 2 cells"),
        ("a.csv", "text,text\na,b", "'text' twice"),
        ("a.csv", "id,Text\n1,a", "line 2, has no field 'text'. Did you mean 'Text'"),
        ("a.parquet", parquet([{"text": "a"}] * 300 + [{"text": None}]), "row 301: .*not null"),
        ("a.parquet", parquet([{"content": "a"}]), "row 1, has no field 'text'.*content"),
        ("a.parquet", parquet([{"text": b"\xff"}]), "row 1: .*not UTF-8"),
        ("a.parquet", "<html>Not found</html>", "does not begin as a Parquet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.arrow", arrow_stream([{"text": 1}]), "row 1: .*must be a string"),
        ("a.jsonl.zst", b"", "cut short"),
        ("a.jsonl.zst", zstd(LINES + b'{"text": "\xff"}'), "line 6, is not valid utf-8"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\0\xa8\1\0\0", "window above 128 MiB"),
        ("a.jsonl", '{"text": "\ufffd"}\n'.encode() + b'{"text": "\xff"}', "line 2, is not valid"),
        ("a.zip", b"PK\3\4", "zip archive"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_bad_record_is_named(save, name, content, message):
    with pytest.raises(rt.ConfigError, match=message):
        rt.RecordSource(save(name, content), 2)


def test_an_array_is_read_whatever_a_block_cuts(save, monkeypatch):
    records = [{"text": 'é\\"😀', "n": -1.5e10, "ok": [True, None]}] * 3
    file = local_file(str(save("a.json", json.dumps(records, indent=1))))
    for block in range(1, 40):
        monkeypatch.setattr(json_records, "_BLOCK", block)
        found = list(read_records(Piece(file), "array", ReadOptions()))
        assert [(place.number, record) for place, record in found] == list(
            zip((2, 10, 18), records, strict=True)
        )


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_spans_of_lines_hold_each_record_once_and_know_its_line(save, ending):
    file = local_file(str(save("a.jsonl", b"\xef\xbb\xbf" + LINES.replace(b"\n", ending))))
    for cut in range(1, file.size):
        pieces = Piece(file, (0, cut)), Piece(file, (cut, file.size))
        found = [each for piece in pieces for each in read_records(piece, "lines", ReadOptions())]
        assert [record for _, record in found] == RECORDS
        assert [str(place)[-6:] for place, _ in found] == [f"line {n}" for n in range(1, 6)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.arrow"])
def test_a_record_past_the_limit_is_refused(save, name):
    writers = {"jsonl": json_lines, "json": json.dumps, "csv": as_csv, "parquet": parquet}
    path = save(name, writers.get(name[2:], arrow_stream)([{"text": "a"}, {"text": "b\n" * 100}]))
    with pytest.raises(rt.ConfigError, match=r"(line|row) \d, is larger than max_record_size"):
        rt.RecordSource(path, 2, max_record_size=100)
    assert len(rt.RecordSource(path, 2, max_record_size=400)) == 101


def test_a_parquet_row_that_is_far_too_large_is_never_unpacked(save, monkeypatch):
    path = save("a.parquet", parquet([{"text": "a"}, {"text": "b" * 10**6}]))
    monkeypatch.delattr("pyarrow.parquet.ParquetFile.iter_batches")
    with pytest.raises(rt.ConfigError, match="row 1 or one of the next 1, is larger"):
        rt.RecordSource(path, 2, max_record_size=1000)


@pytest.mark.slow
def test_a_record_of_gigabytes_is_refused_in_little_memory(save):
    filling = zstd(b"a" * 2**26) * 64
    starts = {"a.jsonl.zst": b'{"text": "', "a.json.zst": b'[{"text": "', "a.csv.zst": b'text\n"'}
    paths = [save(name, zstd(start) + filling) for name, start in starts.items()]
    code = """
import sys, raytrain as rt
for path in sys.argv[1:]:
    try:
        rt.RecordSource(path, 8)
    except rt.ConfigError as error:
        print(error)
"""
    output, peak = run_measured(sys.executable, "-c", code, *paths)
    assert output.count("larger than max_record_size (67,108,864)") == 3
    assert peak < 500e6


def test_a_saved_dataset_is_read_without_its_notes(save, tmp_path):
    import datasets

    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "set", num_shards=2)
    datasets.load_from_disk(tmp_path / "set").map(lambda row: {"n": 1}).shuffle(0)
    assert len(list(tmp_path.glob("set/cache-*"))) == 2
    save("set/data-00000-of-00001.arrow", FILES["data.arrow"])
    save("set/README.md", "# About"), save("set/_SUCCESS", "")
    assert read(tmp_path / "set") == WHOLE
    assert text_of(rt.TextSource(tmp_path / "set", len(WHOLE.encode()))) == WHOLE
    (tmp_path / "set/data-00001-of-00002.arrow").unlink()
    with pytest.raises(rt.ConfigError, match=r"00002\.arrow is missing"):
        read(tmp_path / "set")


@pytest.mark.parametrize("names", ["train/a test/a", "data/train-0 data/validation-0", "train 1"])
def test_a_folder_with_several_splits_gets_a_warning(save, tmp_path, warnings, names):
    for name in names.split():
        save(f"set/{name}.jsonl", LINES)
    rt.RecordSource(tmp_path / "set", 2)
    assert ["held-out" in warning for warning in warnings] == [True] * (names != "train 1")


def test_half_an_emoji_in_a_json_column_is_replaced_as_in_json_lines(save):
    column = pa.array(['"a\\ud83d"'], pa.json_())
    pq.write_table(pa.table({"text": column}), path := save("a.parquet", ""))
    assert text_of(rt.RecordSource(path, 5)) == "a\ufffd\n"


def test_other_columns_are_not_read(save):
    table = [{"text": WHOLE, "image": bytes(10_000), "when": pa.scalar(1, pa.timestamp("ns"))}]
    assert read(save("a.parquet", parquet(table)), text_field="text", max_record_size=999) == WHOLE


def test_a_named_format_wins_over_the_name(save):
    assert read(save("a.txt", FILES["a.csv"]), format="csv") == WHOLE
    assert read(save("a.json", WHOLE), format="text") == WHOLE
    with pytest.raises(rt.ConfigError, match="Parquet, Arrow and compression are recognised"):
        read(save("a.txt", WHOLE), format="parquet")


def test_folders_and_patterns_are_read_alike_everywhere(root):
    top = Location(root) / "in"
    (top.parent / "in2/a.txt").write_bytes(b"Another folder")
    for name in ("b.txt", "a.txt", "sub/c.txt", "sub/d.md", ".hidden/e.txt", "sub/.f.txt"):
        (top / name).write_bytes(zstd(name.rpartition("/")[2][:1].encode()))
    for pattern, text in {"": "abcd", "*.txt": "ab", "**/*.txt": "abc", "s*": "cd"}.items():
        assert text_of(rt.TextSource((top / pattern).url, 2)).split() == list(text)
    (top / "a.txt").write_bytes(zstd(b"z"))
    assert text_of(rt.TextSource(top.url, 2)).split() == list("zbcd")


def test_other_file_systems_serve_too(save, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data/a.jsonl", LINES)
    for inside in ("data/*.jsonl", "data"):
        assert read(f"zip://{inside}::{tmp_path}/data.zip") == WHOLE
    save("a.parquet", FILES["a.parquet"])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert read(f"http://127.0.0.1:{server.server_port}/a.parquet") == WHOLE
        server.shutdown()


@pytest.mark.slow
def test_a_bucket_is_read_through_faults_and_its_changes_are_seen(bucket, proxy):
    file = Location(bucket) / "corpus/a.jsonl.zst"
    file.write_bytes(FILES["a.jsonl.zst"])
    proxy.inject("cut", "GET", "a.jsonl", times=2), proxy.inject(503, "GET", "a.jsonl", times=1)
    assert read(f"{bucket}/corpus") == read(f"{bucket}/*/*.zst") == WHOLE
    file.write_bytes(zstd(LINES.replace(b"One", b"Two")))
    assert read(file.url) == WHOLE.replace("One", "Two")
