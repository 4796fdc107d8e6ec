"""`DataConfig.processes`: the same batches, from children that have the job's code."""

import contextlib
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import raytrain as rt
from raytrain.data.loading.child import LoaderCrashed
from raytrain.data.sources import Sources
from raytrain.data.validation_loader import validation_batches
from raytrain.engine.failures import describe_failure
from tests.clusters import eventually
from tests.recovery.runs import is_gone

pytestmark = pytest.mark.slow

HELPER = """
import os, signal, time

class Numbers:
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 13 and self.fault:
            assert os.environ["JAX_PLATFORMS"] == "cpu" and not os.environ["CUDA_VISIBLE_DEVICES"]
            exec(self.fault)
        return [index, index]

def counted(shard, shards, epoch):
    return ([-100 * shard - n, epoch] for n in range(3))
"""
JOB = """
import helper
import raytrain as rt

def source(fault=""):
    numbers = helper.Numbers(fault)
    return numbers if fault else rt.Mixture({"a": numbers, "b": rt.Stream(helper.counted, 3)})

def make_config():
    data = rt.DataConfig(source=rt.lazy(source), batch_size=8, shuffle=False)
    job = rt.JobConfig(project="p", group="g", name="n")
    return rt.Config(job=job, loop=lambda run: None, dataloader_train=data)
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "helper.py").write_text(HELPER)
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path / "job.py"


def load(config, count, position=None):
    sources = Sources(config, 0, lambda value: [value])
    with contextlib.ExitStack() as resources:
        batches = sources.train_batches(range, position, print, resources)
        pairs = [next(batches) for _ in range(count)]
    return [(batch.tolist(), sources.whole_position(position)) for batch, position in pairs]


def faulty(job, fault):
    config = rt.load_config(job, ["dataloader_train.processes=1"])
    source = rt.lazy(config.dataloader_train.source.target, fault=fault)
    return config.replace(dataloader_train=config.dataloader_train.replace(source=source))


def test_the_batches_are_those_of_threads_and_the_children_end(job):
    before = set(psutil.Process().children())
    config = rt.load_config(job)
    threads = load(config, 12)
    assert load(config.override("dataloader_train.processes=2"), 8, threads[3][1]) == threads[4:]
    eventually(lambda: set(psutil.Process().children()) <= before)


def test_validation_uses_them_and_an_exception_keeps_its_type_and_its_example(job):
    config = faulty(job, "raise KeyError('lost')")
    sources = Sources(config, 0, lambda value: [value])
    with contextlib.ExitStack() as resources:
        children = sources.children(config.dataloader_train, "dataloader_val", print, resources)
        batches = validation_batches(sources.train, batch_size=8, rows_for=range, children=children)
        assert next(batches)[0][:, 0].tolist() == [*range(8)]
        with pytest.raises(KeyError, match="example 13 of the validation source") as raised:
            next(batches)
    assert "in __getitem__" in describe_failure(raised.value).detail


def test_a_crash_is_an_error_that_names_the_example(job):
    with pytest.raises(LoaderCrashed) as raised:
        load(faulty(job, "os.kill(os.getpid(), signal.SIGSEGV)"), 2)
    failure = describe_failure(raised.value)
    assert failure.kind == "error"
    assert "ended by SIGSEGV while reading example 13 of the source" in failure.cause


def test_a_busy_child_dies_with_its_parent(job):
    fault = "print(os.getpid(), flush=True); time.sleep(600)"
    code = f"from {__name__} import *; load(faulty({str(job)!r}, {fault!r}), 2)"
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=root) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    eventually(lambda: is_gone(child), seconds=30)
