"""Maps a function over items on Ray Data, which places the tasks and repeats those that die."""

import functools
import logging
import pickle
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from loguru import logger

from raytrain.cluster.connect import connect_to
from raytrain.cluster.local_cluster import LocalCluster, usable_cpus
from raytrain.errors import RaytrainError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8
"""The most CPUs that one task is given."""
_RETRIES = 10
"""How often a task whose worker died is repeated. Ray Data's default is for ever."""
_QUEUED = 1024
"""Tasks that may wait for a CPU, even on a small cluster. An autoscaler adds nodes for them."""

_made: dict[str, tuple[Callable[[Any], Any], Sequence[Any]]] = {}
"""In a worker process, the function and the items of the map that it last served."""


def map_on_ray(
    make: Callable[[int], Callable[[Item], Result]],
    items: Sequence[Item],
    *,
    address: str | None = None,
    workers: int | None = None,
) -> Generator[tuple[Item, Result], None, None]:
    """Each item with its result, as they finish. An item may be begun more than once.

    Each worker process calls `make(cpus)` once, for the function. Without a cluster to join, a
    private one is started. `workers` limits the items that are under way at once.
    """
    cpus = workers or usable_cpus()
    cluster = functools.partial(LocalCluster, cpus=cpus, prestart=min(cpus, len(items)))
    with connect_to(address, cluster) as is_private:
        import ray
        import ray.data

        from raytrain import ray_internals

        free = [int(node.get("CPU", 0)) for node in ray_internals.free_resources().values()]
        if not any(free) and not is_private:
            logger.info("No CPU of the cluster is free yet. The work starts when one is.")
        # With few items, each gets several cores for its threads.
        spare = (workers or sum(free)) // len(items)
        each = max(1, min([spare, _MOST_THREADS, *filter(None, free)]))
        queued = workers if workers and not is_private else max(2 * sum(free), _QUEUED)
        work = ray.put(cloudpickle.dumps((make, items)))
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        with ray.data.DataContext.current(_context()), warnings.catch_warnings():
            # Ray Data means to drop `max_retries`, and has nothing in its place yet.
            warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
            dataset = ray.data.range(len(items), override_num_blocks=len(items)).map_batches(
                _do_items,  # type: ignore[arg-type]
                batch_size=None,
                fn_args=([work], each),
                num_cpus=each,
                max_retries=_RETRIES,
                compute=ray.data.TaskPoolStrategy(size=min(queued, len(items))),
            )
        try:
            for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                for number, answer in zip(batch["id"], batch["answer"], strict=True):
                    if isinstance(result := pickle.loads(answer), RaytrainError):
                        raise result
                    yield items[number], result
        except ray.exceptions.RayError as error:
            raise RaytrainError(f"Ray could not finish the work: {error}") from None


def _do_items(batch: dict[str, np.ndarray], work: list[Any], cpus: int) -> dict[str, Any]:
    """The Ray Data task. It returns a `RaytrainError`, so that one arrives without a traceback."""
    import ray

    def answer(number: int) -> Any:
        try:
            if (key := work[0].hex()) not in _made:
                make, items = pickle.loads(ray.get(work[0]))
                _made.clear()
                _made[key] = make(cpus), items
            function, items = _made[key]
            return function(items[number])
        except RaytrainError as error:
            return error

    answers = [pickle.dumps(answer(number)) for number in batch["id"]]
    return {"id": batch["id"], "answer": np.array(answers, object)}


def _context() -> Any:
    import ray.data

    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    # The answers take no memory to speak of. So tasks may queue in Ray's scheduler, which starts
    # the next at once. Ray Data's own would leave a worker idle for 0.2 s after each.
    context.op_resource_reservation_enabled = False
    return context
