"""The data is the same on every host, and a change since the last save is told."""

import contextlib
import dataclasses
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grain
import jax
import numpy as np
import pytest

import raytrain as rt
from raytrain.data.loading.fingerprint import SAMPLED_EXAMPLES, fingerprint
from raytrain.data.sources import Sources
from raytrain.storage.location import Location
from raytrain.trainer.loop import train
from tests.snapshot.memory_keepers import Folder
from tests.trainer.support import LINK, job


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_CACHE", str(tmp_path / "cache"))


def data(source):
    return rt.DataConfig(source=rt.lazy(lambda: source), batch_size=4)


def config_of(training, validation=None, **fields):
    sets = None if validation is None else data(validation)
    return job(dataloader_train=data(training), dataloader_val=sets, **fields)


def check(*configs, record=None):
    """Runs each config as a rank, and returns what rank 0 would store."""
    barrier, values = threading.Barrier(len(configs), timeout=60), [None] * len(configs)

    def host(rank):
        def gather(value):
            values[rank] = json.dumps(value)
            barrier.wait()
            gathered = [json.loads(text) for text in values]
            barrier.wait()
            return gathered

        sources = Sources(configs[rank], rank, gather)
        sources.restore({"sources": record} if record else {}, contextlib.ExitStack())
        sources.check()
        return json.loads(json.dumps(sources.record))

    with ThreadPoolExecutor(len(configs)) as pool:
        outcomes = [pool.submit(host, rank) for rank in range(len(configs))]
    assert len({str(outcome.exception()) for outcome in outcomes}) == 1
    return outcomes[0].result()


def files(folder, values):
    folder.mkdir()
    (folder / "a.txt").write_text("".join(f"{n:03}\n" for n in values))
    rows = [{"prompt": f"{n:03}", "completion": "x", "text": f"{n:03}"} for n in values]
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    np.save(folder / "a.npy", values)
    (folder / "images").write_bytes(
        b"\0\0\x08\3\0\0\3\xe8\0\0\0\1\0\0\0\1" + bytes(values.tolist())
    )
    (folder / "labels").write_bytes(b"\0\0\x08\1\0\0\3\xe8" + bytes(1000))
    return folder


SOURCES = {
    "text": lambda at: rt.TextSource(at / "a.txt", 4, split="train"),
    "pairs": lambda at: rt.JsonLinesSource(at / "a.jsonl", 8),
    "documents": lambda at: rt.JsonLinesSource(at / "a.jsonl", 4, text_field="text"),
    "shards": lambda at: rt.TokenSource(at, 2),
    "array": lambda at: rt.ArraySource(x=at / "a.npy"),
    "idx": lambda at: rt.IdxSource(at / "images", at / "labels"),
    "list": lambda at: np.load(at / "a.npy").tolist(),
    "grain": lambda at: grain.MapDataset.source(np.load(at / "a.npy")).shuffle(0).repeat(),
    "mixture": lambda at: rt.Mixture({"a": [1], "b": np.load(at / "a.npy")}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_one_changed_value_is_noticed_and_another_folder_or_time_is_not(tmp_path, warnings, kind):
    values = np.arange(1000) % 200
    first = files(tmp_path / "first", values)
    values[501] = 255
    edited, copy = files(tmp_path / "edited", values), shutil.copytree(first, tmp_path / "copy")
    for path in copy.iterdir():
        os.utime(path, (0, 0))
    first, copy, edited = (config_of(SOURCES[kind](at)) for at in (first, copy, edited))

    record = check(copy, record=check(first, copy))
    assert not warnings
    with pytest.raises(rt.ConfigError, match=r"disagree on dataloader_train.source.* 0 and 2 "):
        check(first, copy, edited)
    check(edited, record=check(edited, edited, record=record))
    assert len(warnings) == 1 and "has other contents" in warnings[0]


def test_validation_sets_are_checked_too(warnings):
    short, long = config_of([1], [1, 2]), config_of([1], [1, 2, 3])
    with pytest.raises(rt.ConfigError, match=r"val.source: rank 0 has 2 examples and rank 1 has 3"):
        check(short, long)
    check(long, record=check(short))
    assert "dataloader_val.source had 2 examples and has 3" in warnings[0]


def test_a_host_that_lacks_a_part_of_a_mixture_is_refused():
    with pytest.raises(rt.ConfigError, match="'b': rank 0 has no examples"):
        check(*(config_of(rt.Mixture(dict.fromkeys(names, range(3)))) for names in ("a", "ab")))


class Computed:
    def __init__(self, example, size=10**12):
        self.example, self.size, self.reads = example, size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return self.example(index)


def test_an_unseeded_augmentation_is_not_taken_for_other_data(warnings):
    check(*(config_of(Computed(lambda _: np.random.default_rng().random())) for _ in "ab"))
    assert len(warnings) == 1 and "Seed any random numbers" in warnings[0]


def test_a_huge_source_costs_a_few_reads():
    source = Computed(float)
    assert fingerprint(source) != fingerprint(Computed(lambda index: -float(index)))
    assert source.reads == SAMPLED_EXAMPLES


def test_many_shards_in_a_bucket_cost_a_few_small_reads(tmp_path, monkeypatch):
    bucket, sizes, read = Location(f"memory://{tmp_path.name}"), [], Location.read_bytes
    for n in range(250):
        (bucket / f"{n}.bin").write_bytes(bytes([n]) * 10**5)

    def noting(*arguments):
        sizes.append(len(content := read(*arguments)))
        return content

    monkeypatch.setattr(Location, "read_bytes", noting)
    before = fingerprint(rt.TokenSource(bucket.url, 8, dtype="uint8"))
    assert len(sizes) <= 5 * SAMPLED_EXAMPLES and max(sizes) <= 4096
    (bucket / "1.bin").write_bytes(b"\xff" * (10**5 + 1))
    assert fingerprint(rt.TokenSource(bucket.url, 8, dtype="uint8")) != before
    bucket.delete()


def test_a_shuffled_grain_split_that_grows_is_refused_and_the_advice_works():
    def halves(size, more=()):
        shuffled = grain.MapDataset.range(size).shuffle(1)
        return config_of(grain.MapDataset.concatenate([shuffled[8:], *more]), shuffled[:8])

    record = check(halves(40))
    with pytest.raises(rt.ConfigError, match="had 40 examples and now has 41"):
        check(halves(41), record=record)
    check(halves(40, [grain.MapDataset.range(40, 41)]), record=record)


def test_a_run_of_the_first_release_keeps_its_split_as_the_data_grows():
    def sides(size, meta):
        rows = (rt.ArraySource(np.arange(size), split=s) for s in ("train", "validation"))
        sources = Sources(config_of(*rows), 0, lambda value: [value])
        with contextlib.ExitStack() as resources:
            sources.restore(meta, resources)
            stored = {"data": {"sources": {"": {"size": len(sources.train)}}}}
            held = list(sources.validation["val"])
            assert sorted([*sources.train, *held]) == list(range(size))
            return held, stored | {"sources": sources.record}

    meta = {"data": {"sources": {"": {"size": 327}}}}
    for size in (345, 345, 1000):
        held, meta = sides(size, meta)
        assert held == [109, 219, 329]
    assert sides(330, {})[0] == [99, 199, 299]


def test_a_resume_and_a_recovery_on_changed_data_warn(tmp_path, warnings):
    def run(value, steps, **link):
        rows = np.full((16, 2), value, np.float32)
        config = config_of(rows, root=tmp_path, trainer={"max_iter": steps})
        train(config, dataclasses.replace(LINK, **link), jax.devices()[:1])
        return sum("The data has changed" in warning for warning in warnings)

    assert run(1, 2) == 0
    assert run(2, 4, snapshot_sink=Folder(tmp_path), snapshot_room=2**20) == 1
    assert run(3, 5, snapshot_source=Folder(tmp_path), is_restart=True) == 2
