"""Streams give the same batches on any number of hosts, and from any position."""

import functools
import itertools
import json

import datasets
import grain
import numpy as np
import pytest

import raytrain as rt
from raytrain.data.loader import TrainLoader, open_source
from raytrain.data.loading import shard_reader
from raytrain.data.loading.stream_rows import whole_position
from raytrain.data.validation_loader import validation_batches
from tests.trainer.support import Rows, history, job, rows_seen


def numbers(shard, shards, epoch=0):
    """Shards have other lengths, and epochs other orders."""
    return np.random.default_rng(epoch).permutation(range(100 * shard, 100 * shard + 7 + shard))


def generator(shard, shards, epoch):
    buffer = np.zeros(2, np.int32)
    for number in numbers(shard, shards, epoch):
        buffer[:] = number
        yield {"x": buffer}


class Counter:
    """Has a state, and counts what is read in the whole process."""

    reads = 0

    def __init__(self, shard, shards, size=9):
        self.first, self.size, self.state = 100 * shard, size, {"next": 0}

    def __iter__(self):
        while self.state["next"] < self.size:
            Counter.reads += 1
            self.state["next"] += 1
            yield {"x": np.full(2, self.first + self.state["next"])}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def packed_grain(shard, shards, epoch, seed):
    texts = grain.MapDataset.source(
        100 * shard + np.random.default_rng([seed, epoch]).permutation(24)
    )
    texts = texts.to_iter_dataset(grain.ReadOptions(0, 0)).filter(lambda n: n % 5)
    texts = texts.map(lambda n: {"x": np.full(1 + n % 3, n)})
    return grain.experimental.FirstFitPackIterDataset(
        texts, length_struct={"x": 4}, num_packing_bins=3
    )


def rows(starts):
    for start in starts:
        yield from ({"x": [n, n]} for n in range(start, start + 6))


def hugging_face_stream(kind):
    """Each epoch is given the same object."""
    return rt.Stream(functools.cache(lambda shard, shards: hugging_face(kind, shard)), 2)


def hugging_face(kind, shard):
    starts = [100 * shard, 100 * shard + 50]
    data = datasets.Dataset.from_list(list(rows(starts))).to_iterable_dataset(2)
    match kind:
        case "generated":
            data = datasets.IterableDataset.from_generator(rows, gen_kwargs={"starts": starts})
            return data.filter(lambda row: row["x"][0] % 4).skip(1).take(7).select_columns("x")
        case "mapped":
            halved = data.map(lambda batch: {"x": batch["x"][::2] * 2}, batched=True, batch_size=5)
            return datasets.concatenate_datasets([halved, data.take(2)]).with_format("numpy")
        case "shuffled":
            return data.shuffle(seed=0, buffer_size=4)
    return datasets.interleave_datasets([data, data.skip(3)])


def stream(make, shards=3):
    return lambda: rt.Stream(make, shards)


def mixture():
    indexed = rt.ArraySource(x=np.full((5, 2), -1) - np.arange(5)[:, None])
    sources = {"a": rt.Stream(generator, 4), "b": indexed, "c": rt.Stream(Counter, 1)}
    return rt.Mixture(sources, {"a": 5, "b": 3, "c": 1})


KINDS = {
    "generator": stream(generator),
    "one shard": stream(generator, 1),
    "stateful": stream(Counter, 2),
    "grain": stream(packed_grain),
    "mixture": mixture,
    **{
        f"hugging face {kind}": functools.partial(hugging_face_stream, kind)
        for kind in ("generated", "mapped", "shuffled", "interleaved")
    },
}


def joined(positions):
    own = [{n: e["read"] for n, e in p["sources"].items() if "read" in e} for p in positions]
    return json.loads(json.dumps(whole_position(positions[0], lambda _: own)))


def read(make, count, hosts=1, position=None, batch_size=6, **options):
    """Global batches, and the position that would be stored after each."""
    loaders = [
        TrainLoader(make(), batch_size=batch_size, rows=own, seed=1, position=position, **options)
        for own in np.split(np.arange(batch_size), hosts)
    ]
    batches, positions = [], []
    try:
        for _ in range(count):
            parts, own = zip(*map(next, loaders), strict=True)
            batches.append(np.concatenate([part["x"] for part in parts]).tolist())
            positions.append(joined(own))
    finally:
        for loader in loaders:
            loader.close()
    return batches, positions


@pytest.mark.parametrize("kind", KINDS)
def test_any_hosts_and_any_position_give_the_same_batches(kind, warnings):
    batches, positions = read(KINDS[kind], 14)
    assert any(
        at["epoch"]
        for e in positions[-1]["sources"].values()
        for at in e.get("positions", {}).values()
    )
    for hosts in (2, 3):
        assert read(KINDS[kind], 14, hosts, threads=2) == (batches, positions)
    position = positions[0]
    for step in range(1, 11):  # Each restore starts from a position that a restore has given.
        again, later = read(KINDS[kind], 4, 1 + step % 3, position, prefetch=0)
        assert again == batches[step : step + 4]
        assert read(KINDS[kind], 1, 1, positions[step - 1], prefetch=0)[0] == again[:1]
        position = later[0]
    assert not warnings
    has_state = any(
        at["state"]
        for p in positions
        for at in p["sources"].get("", {}).get("positions", {}).values()
    )
    assert has_state == kind.endswith(("stateful", "grain", "generated", "mapped"))


def test_each_shard_gives_an_equal_part_and_every_example_once_an_epoch():
    batches = np.array(read(KINDS["generator"], 9)[0])[..., 0]
    for shard in range(3):
        wanted = np.concatenate([numbers(shard, 3, epoch) for epoch in range(3)])
        assert batches[:, 2 * shard : 2 * shard + 2].ravel().tolist() == wanted[:18].tolist()


def test_a_mixture_draws_from_every_shard_by_its_weight():
    drawn = np.array(
        read(lambda: rt.Mixture({"a": rt.Stream(generator, 6), "b": [{"x": [-1, -1]}]}), 8)[0]
    )
    assert np.bincount(drawn[..., 0].ravel() // 100 + 1).tolist() == [24, *[4] * 6]


def test_a_stream_in_a_mixture_shares_its_optional_language_fields():
    masked = rt.Stream(lambda shard, shards: [{"tokens": [1, 2], "loss_mask": [0, 1]}], 1)
    mixed = rt.Mixture({"a": masked, "b": [{"tokens": [3, 4]}]})
    loader = TrainLoader(mixed, batch_size=2, rows=[0, 1], seed=0, prefetch=0)
    assert next(loader)[0]["loss_mask"].tolist() == [[0, 1], [1, 1]]
    loader.close()


def test_a_host_opens_only_its_own_shards_and_a_state_spares_the_replay():
    opened = []

    def make(shard, shards):
        opened.append(shard)
        return Counter(shard, shards, size=10_000)

    position = read(stream(make, 2), 1, batch_size=2000, prefetch=0)[1][0]
    position = read(stream(make, 2), 1, position=position, prefetch=0)[1][0]
    opened.clear()
    Counter.reads = 0
    loader = TrainLoader(
        rt.Stream(make, 2), batch_size=6, rows=[3, 4, 5], seed=0, position=position, prefetch=0
    )
    assert next(loader)[0]["x"][:, 0].tolist() == [1104, 1105, 1106]
    assert (opened, Counter.reads) == ([1], 6)
    loader.close()


def test_a_state_that_leaves_out_a_buffer_is_noticed_and_replayed(warnings):
    class Buffered(Counter):
        def __iter__(self):
            examples = super().__iter__()
            while buffer := list(itertools.islice(examples, 5)):
                yield from reversed(buffer)

    batches, positions = read(stream(Buffered), 4)
    assert read(stream(Buffered), 2, position=positions[1])[0] == batches[2:]
    assert "The state of shard 0 of the source does not restore it" in warnings[0]


def test_a_stream_that_is_not_repeatable_is_refused_between_hosts_and_warned_of_on_a_resume(
    warnings,
):
    def unseeded(shard, shards):
        return ({"x": row} for row in np.random.default_rng().normal(size=(99, 2)))

    with pytest.raises(rt.ConfigError, match="disagree on shard 1 of the stream: ranks 0 and 1"):
        read(stream(unseeded), 1, hosts=2)
    read(stream(unseeded), 1, position=read(stream(unseeded), 2, hosts=3)[1][-1])
    assert "shard 0 of the source now gives other examples" in warnings[0]


def test_a_replay_shows_its_progress(monkeypatch):
    monkeypatch.setattr(shard_reader, "SIGN_SECONDS", 0)
    monkeypatch.setattr(shard_reader, "REPORT_SECONDS", 0)
    make, heard = stream(lambda shard, shards: ({"x": [n]} for n in range(99)), 1), []
    read(make, 1, position=read(make, 2)[1][-1], progress=heard.append)
    assert heard[4].startswith("Replaying shard 0 of the source: 5 of 6 examples, about ")


def faulty(fault, shard, shards):
    for number in range(0 if fault == "empty" and shard == 2 else 9):
        if shard == 2 and number == 3 and fault == "raises":
            raise OSError("unreadable")
        is_odd = shard == 2 and (fault == "other shape" or (number == 3 and fault == "one odd"))
        yield {"x": np.zeros(3 if is_odd else 2)}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("empty", "Shard 2 of the source is empty"),
        ("raises", "while reading example 3 of shard 2 of the source"),
        ("other shape", r"Example 0 of shard 2 of the source has shape \(3,\)"),
        ("one odd", r"Example 3 of shard 2 of the source has shape \(3,\)"),
    ],
)
def test_a_bad_shard_is_named(fault, words):
    with pytest.raises((rt.ConfigError, OSError), match=words):
        read(stream(functools.partial(faulty, fault)), 2)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ({"shards": 0}, {}, "whole number above 0"),
        ({"make": [1, 2]}, {}, "make is a list"),
        ({"make": lambda: None}, {}, r"called as make\(shard, shards\)"),
        ({"shards": 4}, {}, "multiple of the stream's 4 shards"),
        ({}, {"shuffle": True}, "keeps its own order"),
    ],
)
def test_bad_settings_are_refused(arguments, options, words):
    source = rt.lazy(rt.Stream, **{"make": generator, "shards": 3, **arguments})
    with pytest.raises(rt.ConfigError, match=words):
        open_source(rt.DataConfig(source=source, batch_size=6, **options), "dataloader_train")


def test_the_number_of_shards_is_fixed():
    with pytest.raises(rt.ConfigError, match="had 3 shards and now has 2"):
        read(stream(generator, 2), 1, position=read(stream(generator), 1)[1][0])


def test_validation_reads_every_example_once_and_hosts_must_agree():
    def batches(host, **options):
        rows_for = lambda size: range(host, size, 2)  # noqa: E731
        return list(validation_batches(mixture(), batch_size=5, rows_for=rows_for, **options))

    seen = [x for host in (0, 1) for batch, _ in batches(host) for x in batch["x"][:, 0].tolist()]
    streamed = [n for shard in range(4) for n in numbers(shard, 4)]
    assert sorted(seen) == sorted([*streamed, *range(-5, 0), *range(1, 10)])
    assert [size for _, size in batches(1)] == [5] * 9 + [3]
    assert len(batches(0, max_batches=2)) == 2
    with pytest.raises(rt.ConfigError, match="disagree on batch 0 of the validation stream"):
        batches(0, gather=lambda own: [own, [5, 0]])


def plain_rows(shard, shards):
    return (np.full(2, n, np.float32) for n in numbers(shard, shards))


def test_a_run_resumes_on_another_mesh_after_the_last_batch_that_it_trained_on(tmp_path):
    data = rt.DataConfig(source=rt.lazy(rt.Stream, make=plain_rows, shards=2), batch_size=4)
    config = job(
        tmp_path,
        dataloader_train=data,
        dataloader_val=data,
        trainer={"callbacks": {"rows": rt.lazy(Rows)}},
    )
    rt.launch(config, local=True)
    run = rt.launch(config.override("trainer.max_iter=5", "cluster.devices_per_host=2"), local=True)
    shards = [np.tile(numbers(shard, 2), 2)[:10].reshape(5, 2) for shard in (0, 1)]
    assert rows_seen(run.run_dir) == np.hstack(shards).ravel().tolist()
    mean = np.mean([*numbers(0, 2), *numbers(1, 2)])
    weights = rt.load_params(run.run_dir)["w"]
    assert history(run.run_dir)[5]["val/loss"] == pytest.approx(mean * weights.sum())
