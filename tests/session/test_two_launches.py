"""Two launches over one store, as real processes that are frozen or killed at any storage call."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import uuid
from types import SimpleNamespace

import hypothesis
import psutil
import pytest
from hypothesis import strategies as st

import raytrain as rt
from raytrain.checkpoint import orbax_adapter
from raytrain.driver import launch as driver
from raytrain.errors import RaytrainError
from raytrain.records import recorder
from raytrain.records.history import read_metrics
from raytrain.run import lease
from raytrain.run.checkpoints import committed_steps
from raytrain.storage import fence
from raytrain.storage.location import Location
from tests import servers
from tests.clusters import eventually
from tests.session.stand_in import Training, job, seen_by_a_reader, weight

pytestmark = pytest.mark.slow

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "raytrain.driver.launch", "s3fs"])
CALLS = 170
"""A little more than the points at which a launch of four steps can be stopped."""


def launch(root, steps, signature, stop_at, is_refused, clock_shift, environment):
    """In a process of its own, which freezes itself at the point numbered `stop_at`."""
    os.environ.update(environment)
    points, deleting = itertools.count(), threading.local()

    def point():
        if threading.current_thread().name != "lease" and next(points) == stop_at:
            os.kill(os.getpid(), signal.SIGSTOP)

    def before_a_call(location, verb, *arguments, call=Location._try, **options):
        point()
        deleting.now = verb == "delete"
        return call(location, verb, *arguments, **options)

    def after_the_fence(url, check=fence.check):
        check(url)
        # In a bucket, a deletion that has passed the fence cannot be called back.
        if "://" not in url or not getattr(deleting, "now", True):
            point()

    async def during_a_transfer(*arguments, write=orbax_adapter._until):
        point()
        await write(*arguments)
        point()

    def refuse(step):
        if is_refused:
            raise rt.ConfigError("The data is missing.")

    Location._try, fence.check, orbax_adapter._until = (
        before_a_call,
        after_the_fence,
        during_a_transfer,
    )
    # Each is on a machine of its own. The other one is frozen, so no time is spent watching it.
    lease.runs_here = lambda holder: None
    lease._next_change = lambda *arguments: None
    lease.time = SimpleNamespace(
        time=lambda: time.time() + clock_shift.value,
        strftime=time.strftime,
        localtime=time.localtime,
    )
    recorder.LOCAL_PERIOD = recorder.BUCKET_PERIOD = 60
    driver.train_here = Training(signature, refuse)
    try:
        rt.launch(job(root, steps, "checkpoint.keep_last=2"), local=True)
    except RaytrainError as error:
        print(error)
        sys.exit(2)


class Launch:
    def __init__(self, root, steps, signature, stop_at=None, is_refused=False):
        self._clock_shift = PROCESSES.Value("d", 0, lock=False)
        arguments = root, steps, signature, stop_at, is_refused, self._clock_shift, dict(os.environ)
        self.process = PROCESSES.Process(target=launch, args=arguments)
        self.process.start()
        eventually(lambda: self.process.exitcode is not None or self.is_frozen, every=0.01)

    @property
    def is_frozen(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def end(self, how):
        """Kill it, or wake it as if it had been frozen for a minute, and wait for its end."""
        if self.process.exitcode is None:
            self._clock_shift.value = 60
            os.kill(self.process.pid, signal.SIGKILL if how == "kill" else signal.SIGCONT)
            self.process.join()
        assert self.process.exitcode in (0, 2, -signal.SIGKILL)


class Store:
    """A run folder, and what must be true of it whenever no launch is running."""

    def __init__(self, root):
        self.run, self.newest, self.own_files = Location(root) / "p/g/run", 0, []

    def check(self):
        folder = self.run / "checkpoints"
        steps = committed_steps(folder)
        assert max(steps, default=0) >= self.newest
        self.newest = max(steps, default=0)
        history = {record["step"]: record["loss"] for record in read_metrics(self.run)}
        assert history.keys() >= set(range(1, self.newest + 1))
        for step in steps:
            assert int(weight(folder / step)) == int(history[step]) == step
        assert [file.read_bytes() for file in self.own_files] == [b"mine"] * len(self.own_files)
        for place in ("", "executables/", "checkpoints/", "job_runs/", "logs/"):
            self.own_files.append(self.run / f"{place}notes-{len(self.own_files)}")
            self.own_files[-1].write_bytes(b"mine")


def play(root, first_stop, is_refused, second_stop, endings, first_ends_first):
    store = Store(root)
    launches = [first := Launch(root, 4, 0.25, first_stop, is_refused)]
    try:
        store.check()
        launches.append(second := Launch(root, 6, 0.5, second_stop))
        store.check()
        if second.process.exitcode == 0:
            before = seen_by_a_reader(store.run)
            assert before["status"]["state"] == "finished" and before["weights"][6] == 6.5
            first.end(endings[0])
            assert seen_by_a_reader(store.run) == before
        for one, how in list(zip(launches, endings, strict=True))[:: 1 if first_ends_first else -1]:
            one.end(how)
            store.check()
        assert Launch(root, 8, 0.75).process.exitcode == 0
        store.check()
        after = seen_by_a_reader(store.run)
        assert after["status"]["state"] == "finished" and after["weights"][8] == 8.75
    finally:
        for one in launches:
            one.process.kill()


@pytest.mark.parametrize(
    ("storage", "examples"),
    [
        ("disk", 10),
        ("s3", 2),
        pytest.param("disk", 60, marks=pytest.mark.endurance),
        pytest.param("s3", 12, marks=pytest.mark.endurance),
    ],
)
@pytest.mark.long
def test_nothing_is_lost_and_a_replaced_launch_changes_nothing(storage, examples, tmp_path):
    ending = st.sampled_from(["wake", "wake", "kill"])
    # Even over the range: `integers` would favour the first few calls.
    stop = st.randoms(use_true_random=True).map(lambda generator: generator.randrange(CALLS))

    @hypothesis.seed(examples)
    @hypothesis.settings(
        max_examples=examples, deadline=None, database=None, phases=[hypothesis.Phase.generate]
    )
    @hypothesis.given(
        stop,
        st.sampled_from([False] * 3 + [True]),
        st.none() | stop,
        st.tuples(ending, ending),
        st.booleans(),
    )
    def check(first_stop, is_refused, second_stop, endings, first_ends_first):
        first_stop = first_stop // 2 if is_refused else first_stop  # It makes fewer calls.
        play(
            f"{place}/{uuid.uuid4().hex}",
            first_stop,
            is_refused,
            second_stop,
            endings,
            first_ends_first,
        )

    with contextlib.ExitStack() as stack:
        place = tmp_path
        if storage == "s3":
            server = stack.enter_context(servers.s3_server())
            stack.enter_context(server.environment())
            place = server.bucket()
        check()
