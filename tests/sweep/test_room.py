import pytest

from raytrain.cluster import room
from tests.trainer.support import job

CPUS, GPUS = {"CPU": 4}, {"CPU": 64, "GPU": 8}
ON_GPUS = ("cluster.accelerator=gpu", "cluster.devices_per_host=4")


@pytest.mark.parametrize(
    ("nodes", "overrides", "grows", "expected"),
    [
        ([CPUS] * 2, (), False, 8),
        ([CPUS] * 2, ("cluster.hosts=2", "recovery.spare_hosts=1"), False, 2),
        ([CPUS, GPUS, GPUS], ON_GPUS, False, 4),
        ([CPUS], ON_GPUS, False, 1),
        ([CPUS], ON_GPUS, True, room.WAITING_RUNS),
        ([CPUS, GPUS], ON_GPUS, True, 2 + room.WAITING_RUNS),
    ],
)
def test_as_many_as_the_nodes_hold_and_some_more_for_an_autoscaler(
    monkeypatch, nodes, overrides, grows, expected
):
    known = {"NodeManagerAddress": "10.0.0.1", "Labels": {}, "Alive": True}
    rows = [known | {"NodeID": str(n), "Resources": each} for n, each in enumerate(nodes)]
    monkeypatch.setattr(room.ray, "nodes", lambda: [*rows, rows[0] | {"Alive": False}])
    monkeypatch.setattr(room.ray_internals, "has_autoscaler", lambda: grows)
    assert room.how_many_fit([job().override(*overrides)] * 20) == expected
