import collections
import contextlib
import json
import threading
import traceback

import grain
import numpy as np
import pytest

import raytrain as rt
from raytrain.data.loader import TrainLoader, open_source
from raytrain.data.loading.child import Child, LoaderCrashed
from raytrain.data.loading.order import Shuffle
from raytrain.data.validation_loader import validation_batches


def take(source, steps, batch_size=8, rows=None, seed=0, **options):
    """The batches of `steps` steps, and the position after them as a checkpoint would hold it."""
    rows = range(batch_size) if rows is None else rows
    loader = TrainLoader(source, batch_size=batch_size, rows=rows, seed=seed, **options)
    with contextlib.closing(loader):
        results = [next(loader) for _ in range(steps)]
    return [batch for batch, _ in results], json.loads(json.dumps(results[-1][1]))


def stream(*args, **options):
    batches, position = take(*args, **options)
    return np.concatenate(batches).tolist(), position


def mixture(**weights):
    """Source "a" gives the numbers from 0, "b" from 1000 and "c" from 2000."""
    ranges = {"a": range(37), "b": range(1000, 1050), "c": range(2000, 2011)}
    return rt.Mixture({name: ranges[name] for name in weights}, weights)


SOURCES = {"plain": range(37), "mixture": mixture(a=0.5, b=0.37, c=0.013)}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def test_each_epoch_has_every_example_once_in_a_new_order():
    seen, _ = stream(range(20), 8)
    epochs = [seen[:20], seen[20:40], seen[40:60]]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert stream(range(20), 8, seed=1)[0][:20] not in epochs


def test_the_order_is_stable_across_releases():
    assert stream(range(10), 1)[0] == [1, 4, 3, 7, 5, 8, 9, 6]


@pytest.mark.parametrize(
    ("size", "order"),
    [
        (2**20, [259023, 419641, 795347, 634015, 1213745, 2024383]),
        (2**20 + 1, [1046730, 821114, 625345, 827259, 1741102, 2017630]),
        (3 * 10**6, [347340, 709673, 748263, 2102670, 5235322, 5625059]),
        (
            10**12,
            [925241339746, 35450090948, 532967804862, 383784650651, 1979314332386, 1983909177278],
        ),
    ],
)
def test_large_sources_keep_the_order_of_the_first_release(size, order):
    """Above 2**20 examples the order is Grain's, which an upgrade of Grain could change."""
    draws = np.array([0, 1, 2, size - 1, size, size + 1])
    assert Shuffle(size, seed=0)(draws).tolist() == order


def test_unshuffled_and_smaller_than_a_batch():
    assert stream(range(3), 1, shuffle=False)[0] == [0, 1, 2, 0, 1, 2, 0, 1]
    assert stream([5], 1)[0] == [5] * 8


@pytest.mark.parametrize("size", [2**16, 2**16 + 1])
def test_grains_shuffle_is_a_permutation(monkeypatch, size):
    monkeypatch.setattr("raytrain.data.loading.order.TABLE_LIMIT", 0)
    order = Shuffle(size, seed=5)(np.arange(size))
    np.testing.assert_array_equal(np.sort(order), np.arange(size))


def test_a_huge_source_is_shuffled_without_a_table():
    class Huge:
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            return index / 10**12

    seen, _ = stream(Huge(), 4)
    assert len(set(seen)) == 32 and min(seen) < 0.3 and 0.7 < max(seen) < 1


@each_source
@pytest.mark.parametrize("rows", [[0, 1], [4, 5, 6, 7], [6, 2, 3]])
def test_a_host_gets_its_rows_of_the_same_global_batch(source, rows):
    whole, position = take(source, 12)
    part, part_position = take(source, 12, rows=rows, threads=3, prefetch=4)
    np.testing.assert_array_equal(part, np.array(whole)[:, rows])
    assert part_position == position


def test_a_host_reads_only_its_rows():
    read = []

    class Watched(list):
        def __getitem__(self, index):
            read.append(index)
            return index

    assert stream(Watched(range(99)), 3, rows=[2, 3], prefetch=0)[0] == read


@each_source
@pytest.mark.parametrize("batch_size", [1, 8, 16, 40])
def test_a_new_batch_size_continues_the_same_sequence(source, batch_size):
    first, position = stream(source, 5)
    second, _ = stream(source, 160 // batch_size, batch_size, position=position)
    assert first + second == stream(source, 1, 200)[0]


def test_a_mixture_keeps_its_weights_in_every_batch():
    batches, position = take(mixture(a=3, b=1, c=0), 10)
    assert all((batch < 1000).sum() == 6 for batch in batches)
    consumed = {name: entry["consumed"] for name, entry in position["sources"].items()}
    assert consumed == {"a": 60, "b": 20, "c": 0}


def test_changing_the_mixture_neither_skips_nor_repeats():
    stages = [
        range(37),
        mixture(a=1, b=1),
        mixture(a=1, b=7),
        mixture(b=1, c=1),
        mixture(c=1, b=0, a=3),
        range(37),
        mixture(a=1, b=1, c=2),
    ]
    seen, position, shares = [], None, []
    for source in stages:
        values, position = stream(source, 3, position=position)
        seen += values
        shares.append(sum(value < 1000 for value in values))
    assert shares == [24, 12, 3, 0, 18, 24, 6]
    for thousand, name in enumerate("abc"):
        own = [value for value in seen if value // 1000 == thousand]
        assert own == stream(mixture(**{name: 1}), 1, len(own))[0]


def test_nested_mixtures_multiply_their_weights():
    _, position = take(rt.Mixture({"x": mixture(a=1, b=3), "y": [7]}), 2)
    consumed = {name: entry["consumed"] for name, entry in position["sources"].items()}
    assert consumed == {"x/a": 2, "x/b": 6, "y": 8}


def test_a_mixture_gives_plain_text_a_full_mask():
    pairs = [{"tokens": [2, 2], "loss_mask": np.float32([0, 1])}]
    source = rt.Mixture({"pairs": pairs, "text": rt.ArraySource(tokens=[[1, 1]])})
    (batch,), _ = take(source, 1, 2)
    assert batch["loss_mask"].tolist() == [[0, 1], [1, 1]]
    assert [example["loss_mask"].tolist() for example in source] == [[0, 1], [1, 1]]


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ({}, None, "at least one"),
        ({"a": []}, None, "'a' .* is empty"),
        ({"a/b": [1]}, None, "without '/'"),
        ({"code": [1]}, {"cod": 1}, "Did you mean 'code'"),
        ({"a": [1], "b": [1]}, {"a": 1}, "lacks 'b'"),
        ({"a": [1]}, {"a": -1}, "0 or more"),
        ({"a": [1]}, {"a": float("nan")}, "0 or more"),
        ({"a": [1]}, {"a": 0}, "every weight is 0"),
    ],
)
def test_bad_mixtures(sources, weights, message):
    with pytest.raises(rt.ConfigError, match=message):
        rt.Mixture(sources, weights)


def test_examples_may_nest_and_get_jaxs_dtypes():
    Pair = collections.namedtuple("Pair", "x y")
    example = {"a": (1, [0.5, 1.5]), "b": Pair(True, np.ones(3, "bfloat16"))}
    (batch,), _ = take([example], 1, 2)
    assert batch["a"][0].dtype == np.int32
    assert (batch["a"][1].dtype, batch["a"][1].shape) == (np.float32, (2, 2))
    assert (batch["b"].x.dtype.name, batch["b"].y.dtype.name) == ("bool", "bfloat16")


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": [1, 2, 3]}, r"shape \(3,\) at \['x'\]"),
        ({"x": "one"}, r"the str 'one' at \['x'\]"),
        ({"x": None}, "the NoneType"),
        ({"x": [[1], [1, 2]]}, "a ragged list"),
        ({"y": [1, 2]}, "the fields"),
        ({"x": [1, 2], "y": 1}, "the fields"),
    ],
)
def test_a_bad_example_is_named(bad, message, batch_size):
    with pytest.raises(rt.ConfigError, match=f"Example 1 of the source has {message}"):
        take([{"x": [1, 2]}, bad], 2, batch_size, shuffle=False)


@pytest.mark.parametrize("value", [0.5, 2**40])
def test_values_are_never_truncated(value):
    with pytest.raises(rt.ConfigError, match="do not fit the int32"):
        take([1, value], 2, 1, shuffle=False)


@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_a_users_exception_comes_at_its_step_with_its_traceback(raised, seen):
    class Broken(list):
        def __getitem__(self, index):
            if index == 2:
                raise raised("mine")
            return index

    loader = TrainLoader(Broken(range(4)), batch_size=1, rows=[0], seed=0, shuffle=False)
    with contextlib.closing(loader):
        assert [next(loader)[0].item() for _ in range(2)] == [0, 1]
        with pytest.raises(seen) as caught:
            next(loader)
    text = "".join(traceback.format_exception(caught.value))
    assert 'raise raised("mine")' in text and "example 2" in text


def test_batches_are_read_ahead_and_the_threads_end():
    ahead, readers = threading.Event(), set()

    class Watched(list):
        def __getitem__(self, index):
            readers.add(threading.current_thread())
            if index == 1:
                ahead.set()
            return index

    loader = TrainLoader(Watched(range(9)), batch_size=1, rows=[0], seed=0, shuffle=False)
    assert ahead.wait(60)
    loader.close()
    (reader,) = readers
    reader.join(60)
    assert not reader.is_alive()


def test_grain_augments_anew_in_each_epoch_and_repeatably():
    source = grain.MapDataset.range(8).random_map(lambda i, rng: i + rng.random() / 2, seed=0)
    (first, second), _ = take(source, 2)
    assert sorted(first.astype(int)) == sorted(second.astype(int)) == list(range(8))
    assert not set(first) & set(second)
    np.testing.assert_array_equal(take(source, 1, position=take(source, 1)[1])[0], [second])


def test_an_endless_grain_source_keeps_its_order():
    source = grain.MapDataset.range(5).repeat()
    assert stream(source, 1)[0] == [0, 1, 2, 3, 4, 0, 1, 2]
    with pytest.raises(rt.ConfigError, match="never ends"):
        next(validation_batches(source, batch_size=4, rows_for=range))
    assert len(list(validation_batches(source, batch_size=4, rows_for=range, max_batches=3))) == 3


def test_grains_filter_is_refused():
    with pytest.raises(rt.ConfigError, match=r"Example 1 .* is None.*`filter`"):
        take(grain.MapDataset.range(8).filter(lambda i: i != 1), 1)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("hosts", [1, 2, 4])
def test_validation_sees_each_example_once(hosts, shuffled):
    seen = []
    for host in range(hosts):
        passed = list(
            validation_batches(
                mixture(a=1, b=9, c=1),
                batch_size=8,
                rows_for=lambda size, host=host: range(host, size, hosts),
                shuffle=shuffled,
            )
        )
        assert [size for _, size in passed] == [8] * 12 + [2]
        seen += [value for batch, _ in passed for value in batch]
    assert sorted(seen) == [*range(37), *range(1000, 1050), *range(2000, 2011)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (i for i in range(3)), "is a stream: .*__len__.*rt.Stream"),
        (lambda: grain.MapDataset.range(3).to_iter_dataset(), "is a stream"),
        (list, "is empty"),
        (lambda: None, "not a sequence"),
        (lambda: {"x": [1]}, "ArraySource"),
        (lambda: rt.TextSource("absent.txt", 8), "no file at 'absent.txt'"),
    ],
)
def test_unusable_sources_are_refused_by_field(make, message):
    config = rt.DataConfig(source=rt.lazy(make), batch_size=1)
    with pytest.raises(rt.ConfigError, match=f"dataloader_train.source.*{message}"):
        open_source(config, "dataloader_train")


def test_a_crash_is_reported_even_if_its_signal_has_no_name():
    child = Child(b"", b"", print)
    child._process.send_signal(40)
    with pytest.raises(LoaderCrashed, match="ended by signal 40 while starting"):
        child.do("rows")
    child.close()
