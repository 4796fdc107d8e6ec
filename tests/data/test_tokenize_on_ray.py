"""`raytrain tokenize` on two nodes and an S3 server, through real kills, and then a run on it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import raytrain as rt
from raytrain.cluster.local_cluster import LocalCluster
from raytrain.storage.location import Location
from tests.clusters import eventually
from tests.data.corpora import contents, documents, json_lines, parquet, tokenize, zstd

pytestmark = pytest.mark.slow
JOBS = Path(__file__).parents[2] / "jobs"


def write_corpus(folder):
    """Eight files, each of which is a part."""
    rng, texts = np.random.default_rng(0), []
    for number in range(8):
        some = [f"{number}-{n} {rng.bytes(400).hex()}" for n in range(300)]
        records, texts = [{"text": text} for text in some], texts + some
        if number % 2:
            (folder / f"{number}.parquet").write_bytes(parquet(records))
        else:
            (folder / f"{number}.jsonl.zst").write_bytes(zstd(json_lines(records)))
    return texts


def busy_workers(cluster):
    family = (p for node in cluster.nodes for p in psutil.Process(node.pid).children(True))
    return [p for p in family if p.status() != "zombie" and "MapBatches" in "".join(p.cmdline())]


@pytest.mark.long
def test_a_killed_worker_and_a_killed_driver_lose_no_document(bucket, proxy, tokenizer, tmp_path):
    texts, out = write_corpus(Location(bucket) / "in"), f"{bucket}/out"
    command = [sys.executable, "-m", "raytrain", "tokenize", f"{bucket}/in", "-o", out]
    command += ["--tokenizer", str(tokenizer), "--validation-fraction", "0.1"]
    with LocalCluster() as cluster:
        cluster.add_nodes([{}, {}])
        command += ["--address", cluster.address]
        # Each stall holds a worker between a shard's two files.
        first = proxy.inject("stall", "PUT", r"\.marks", times=2)
        with subprocess.Popen(command) as driver:
            try:
                eventually(lambda: not first.times)
                last = proxy.inject("stall", "PUT", "train-000007-000.marks")
                workers = busy_workers(cluster)
                assert len({worker.ppid() for worker in workers}) == 2  # One on each node.
                for worker in workers:
                    worker.kill()
                receipts = Location(out) / "receipts"
                eventually(lambda: last.hit.is_set() and len(receipts.list()) == 7, every=0.3)
            finally:
                driver.kill()
        eventually(lambda: not busy_workers(cluster))
        proxy.heal()
        with pytest.raises(rt.ConfigError, match="is unfinished"):
            rt.TokenSource(out, 16)
        proxy.requests.clear()
        again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 0, again.stderr
    assert "8 parts, of which 7 are done already" in again.stderr and "100%" in again.stderr
    written = [path for method, path in proxy.requests if method == "PUT"]
    assert all("000007" in path or "manifest" in path for path in written)
    assert sorted(documents(out, "train") + documents(out, "validation")) == sorted(texts)
    tokenize(f"{bucket}/in", tmp_path / "alone", str(tokenizer), validation_fraction=0.1)
    assert contents(out) == contents(tmp_path / "alone")

    source = rt.lazy(rt.TokenSource, paths=out, length=32, segments=True, split="train")
    small = ["model.hidden_size=32", "model.num_hidden_layers=1", "scheduler.learning_rate=0.02"]
    short = ["cluster.hosts=1", "trainer.max_iter=20", "trainer.max_val_iter=1"]
    config = rt.load_config(JOBS / "gpt.py", [f"job.root={tmp_path}", *small, *short])
    config = config.replace(
        dataloader_train=rt.DataConfig(source=source, batch_size=8),
        trainer=config.trainer.replace(callbacks={}),
    )
    assert rt.launch(config, local=True).metrics["val/loss"] < 3.2  # Of hex digits, ln 16 is 2.8.


@pytest.mark.endurance
def test_a_private_cluster_writes_the_same_on_any_number_of_workers_and_names_a_bad_record(
    tmp_path,
):
    write_corpus(corpus := Location(tmp_path / "in"))

    def run(name, *options):
        command = [sys.executable, "-m", "raytrain", "tokenize", corpus.url, "-o", tmp_path / name]
        return subprocess.run([*command, *options], capture_output=True, text=True)

    assert [run(str(n), "--workers", str(n)).returncode for n in (1, 3)] == [0, 0]
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    (corpus / "9.jsonl").write_bytes(b'{"text": "a"}\n{"text": ')
    failed = run("bad")
    assert failed.returncode == 2 and "Traceback" not in failed.stderr
    assert "9.jsonl, line 2, is not valid JSON" in failed.stderr
