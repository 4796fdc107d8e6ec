"""`TokenSource` on the shards of other tools."""

import io
import shutil
import struct
import uuid
from pathlib import Path

import numpy as np
import pytest

import raytrain as rt
from raytrain.data.loading.fingerprint import fingerprint
from raytrain.storage.location import Location, in_parallel
from tests.data.corpora import whole, zstd

TOOLS = Path(__file__).parents[1] / "fixtures/other-tools"
TOKENS = [5, 6, 7, 8, 9, 70000, 11, *range(12, 21)]
IDS = np.arange(100, 164)


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def llmc(tokens, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
    return header + tokens.astype(dtype).tobytes()


@pytest.mark.parametrize(
    "path",
    [
        *("megatron", "megatron/*", "megatron/corpus_text_document"),
        *("megatron/corpus_text_document.idx", "datatrove", "datatrove/*", "datatrove/00000.ds"),
    ],
)
def test_indexed_shards_give_their_type_and_their_documents(path):
    batch = whole(rt.TokenSource(TOOLS / path, 8, segments=True))
    assert batch["tokens"].ravel().tolist() == TOKENS
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 1, 1, 2, 2, 3], [1] * 8]
    assert set(rt.TokenSource(TOOLS / path, 8)[0]) - {"loss_mask"} == {"tokens"}
    with pytest.raises(rt.ConfigError, match=r"dtype is uint16, but .* says u?int32"):
        rt.TokenSource(TOOLS / path, 8, dtype="uint16")


def test_datatrove_also_gives_a_mask_and_a_tokenizer():
    source = rt.TokenSource(TOOLS / "datatrove", 8)
    assert whole(source)["loss_mask"].ravel().tolist() == [token % 2 for token in TOKENS]
    assert source.tokenizer.name == "someone/tiny"


@pytest.mark.parametrize("name", sorted(str(p.relative_to(TOOLS)) for p in TOOLS.glob("*/*")))
def test_any_file_that_is_cut_short_is_refused(tmp_path, name):
    path = shutil.copytree(TOOLS, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(rt.ConfigError, match=r"cut short|not as datatrove writes"):
        rt.TokenSource(path.parent, 8)


@pytest.mark.parametrize("name", ["a.bin", "a.npy", "shard_7.tokens", "shard"])
@pytest.mark.parametrize(
    "content",
    [
        npy(IDS),
        llmc(IDS),
        llmc(IDS, 20240801, 7, "<u4"),
        struct.pack("<7sQBQ", b"LITPKDS", 1, 8, len(IDS)) + IDS.astype("<u2").tobytes(),
    ],
)
def test_a_header_is_known_by_its_content(save, tmp_path, name, content):
    save(f"in/{name}", content), save("in/notes.txt", "Not a shard.")
    assert whole(rt.TokenSource(tmp_path / "in", 8))["tokens"].ravel().tolist() == IDS.tolist()


def test_bare_integers_may_be_named_npy_and_a_npy_file_outranks_dtype(save, warnings):
    bare = rt.TokenSource(save("a.npy", IDS.astype("<u4").tobytes()), 64, dtype="uint32")
    assert not warnings
    headed = rt.TokenSource(save("b.npy", npy(IDS)), 64, dtype="uint16")
    assert bare[0]["tokens"].tolist() == headed[0]["tokens"].tolist() == IDS.tolist()
    assert "says that it holds int64" in warnings[0]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (llmc(IDS), {"dtype": "uint32"}, "llm.c index or header .* says uint16"),
        (llmc(IDS)[:-2], {}, "cut short"),
        (llmc(IDS, version=2), {"dtype": "uint16"}, "another version"),
        (IDS.astype("<u4").tobytes(), {"dtype": "uint16"}, "are wider. Pass dtype='uint32'"),
        (IDS.astype("<u4").tobytes(), {}, "such as 'uint32'"),
        (zstd(npy(IDS)), {"dtype": "uint8"}, "compressed with zstd"),
        (llmc(IDS), {"segments": True}, "Pass the tokenizer"),
    ],
)
def test_what_would_be_misread_is_refused(save, content, options, message):
    with pytest.raises(rt.ConfigError, match=message):
        rt.TokenSource(save("a.bin", content), 8, **options)


def test_text_is_no_shard(save):
    with pytest.raises(rt.ConfigError, match="is text, not a shard"):
        rt.TokenSource(save("a.jsonl", '{"text": "abcd"}'), 2, dtype="uint16")


def test_a_users_own_index_beside_bare_integers_is_left_alone(save):
    save("a.idx", npy(IDS)), save("a.bin.index", "0 7 9"), save("a.bin.metadata", "{}")
    source = rt.TokenSource(save("a.bin", IDS.astype("<u2").tobytes()), 64, dtype="uint16")
    assert source[0]["tokens"].tolist() == IDS.tolist()


def test_without_an_index_documents_end_with_the_end_token(save, tokenizer):
    path = save("a.npy", npy(np.array([7, 2, 8, 2, 9, 9, 2, 9])))
    batch = whole(rt.TokenSource(path, 4, segments=True, tokenizer=tokenizer))
    assert batch["segment_ids"].tolist() == [[1, 1, 2, 2], [1, 1, 1, 2]]


def test_a_shard_unlike_those_that_were_opened_is_never_misread():
    top = Location(f"memory://{uuid.uuid4().hex}")
    for number in range(100):
        content = npy(IDS[:32].astype("<u4")) if number == 3 else npy(IDS.astype("<u2"))
        (top / f"{number:03}.npy").write_bytes(content)
    source = rt.TokenSource(top.url, 64)
    assert source[2]["tokens"].tolist() == IDS.tolist()
    with pytest.raises(rt.ConfigError, match=r"003.npy \(NumPy, uint32\) is not laid out like"):
        source[3]


def test_the_split_is_the_same_on_a_disk_and_in_a_bucket_in_any_order_of_reading(save, tmp_path):
    top = Location(f"memory://{uuid.uuid4().hex}")
    for number in range(70):
        content = npy(np.arange(2 * (5 + number)) + 1000 * number)
        (top / f"{number}.npy").write_bytes(content), save(f"{number}.npy", content)

    def firsts(path, split, order):
        source = rt.TokenSource(path, 2, split=split, validation_fraction=0.1)
        return {n: int(source[n]["tokens"][0]) for n in range(len(source))[::order]}

    train, held = (firsts(top.url, split, -1) for split in ("train", "validation"))
    assert held == firsts(tmp_path, "validation", 1)
    assert len({*train.values(), *held.values()}) == len(train) + len(held) == sum(range(5, 75))


@pytest.mark.slow
def test_many_shards_in_a_bucket_are_opened_with_few_requests(bucket, proxy):
    top, content = Location(bucket) / "shards", llmc(np.arange(400))
    shards = [top / f"{number:04}.bin" for number in range(400)]
    in_parallel(lambda shard: shard.write_bytes(content), shards)
    for paths in (top.url, f"{top.url}/*.bin", [shard.url for shard in shards]):
        proxy.requests.clear()
        source = rt.TokenSource(paths, 4, split="train")
        assert len(source) == 400 * 99 and len(proxy.requests) < 50
    assert fingerprint(source)["digest"] and len(proxy.requests) < 130
