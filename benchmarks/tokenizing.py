"""`raytrain tokenize`: its speed beside `tokenizers` and `datasets`, and on a larger corpus.

The corpus is the Python source of the installed packages, in documents of up to 8,000 characters.
"""

import contextlib
import functools
import itertools
import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders import against, header, parser, row, run_chosen, spread
from tests import offline

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
FILE_BYTES, BATCH, ROUNDS = 25 * 10**6, 1000, 3
FORMATS = {"Parquet": "parquet", "JSON Lines with zstd": "jsonl.zst"}


def documents():
    """Without end: when the packages run out, they are read again."""
    for path in itertools.cycle(sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))):
        text = path.read_text("utf-8", "replace")
        yield from (text[start : start + 8000] for start in range(0, len(text), 8000))


def write_corpus(folder, megabytes, suffixes):
    source = documents()
    for number in range(megabytes * 10**6 // FILE_BYTES):
        texts, size = [], 0
        while size < FILE_BYTES:
            texts.append(next(source))
            size += len(texts[-1])
        for suffix in suffixes:
            (folder / suffix).mkdir(parents=True, exist_ok=True)
            path = str(folder / suffix / f"{number:04}.{suffix}")
            if suffix == "parquet":
                pq.write_table(pa.table({"text": texts}), path, row_group_size=1000)
            else:
                with pa.output_stream(path, "zstd") as file:
                    file.write("".join(json.dumps({"text": t}) + "\n" for t in texts).encode())


@functools.cache
def library_tokenizer():
    import tokenizers
    from huggingface_hub import hf_hub_download

    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode_batch(folder, *, read_ids=False):
    """Only the library's calls are timed: the text is in memory, and nothing is written."""
    seconds = 0.0
    for path in sorted((folder / "parquet").iterdir()):
        texts = pq.read_table(path)["text"].to_pylist()
        began = time.perf_counter()
        for start in range(0, len(texts), BATCH):
            encodings = library_tokenizer().encode_batch(texts[start : start + BATCH])
            if read_ids:
                _ = [encoding.ids for encoding in encodings]
        seconds += time.perf_counter() - began
    return seconds


def ids_of(batch):
    return {"ids": [each.ids for each in library_tokenizer().encode_batch(batch["text"])]}


def datasets_map(folder):
    """Only `map` is timed, and not the conversion from Parquet that comes before it."""
    import datasets

    datasets.disable_progress_bars()
    files, cache = str(folder / "parquet/*"), str(folder / "datasets")
    rows = datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=cache)
    began = time.perf_counter()
    rows.map(ids_of, batched=True, num_proc=2, remove_columns="text", load_from_cache_file=False)
    seconds = time.perf_counter() - began
    rows.cleanup_cache_files()
    return seconds


def tokenize(inputs, output):
    """On the cluster that this process has joined: from the listing to the manifest."""
    from raytrain.cluster.ray_data import map_on_ray
    from raytrain.tokenizing import command

    shutil.rmtree(output, ignore_errors=True)
    began = time.perf_counter()
    job, files = command.prepare(inputs, output, TOKENIZER)
    manifest = command.tokenize(job, files, map_on_ray, lambda line: None)
    return time.perf_counter() - began, manifest["train"]["tokens"]


def speed(options):
    """Tokens a second, start-up aside."""
    import tokenizers

    from raytrain.cluster.connect import join
    from raytrain.cluster.local_cluster import LocalCluster, usable_cpus

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_corpus(folder, options.megabytes, FORMATS.values())
        cluster = stack.enter_context(LocalCluster(cpus=usable_cpus()))
        stack.enter_context(join(cluster.address, private=True))
        _, tokens = tokenize(folder / "parquet", folder / "out")  # Starts the workers.

        def ours(suffix):
            return lambda: tokenize(folder / suffix, folder / "out")[0]

        contenders = {
            "`encode_batch`": lambda: encode_batch(folder),
            "`encode_batch`, and reading its `ids`": lambda: encode_batch(folder, read_ids=True),
            "`datasets.map`, two processes": lambda: datasets_map(folder),
            **{f"`raytrain tokenize`, {title}": ours(suffix) for title, suffix in FORMATS.items()},
        }
        rates = {title: [] for title in contenders}
        for title in [*contenders] * (1 if options.quick else ROUNDS):
            rates[title].append(tokens / contenders[title]() / 1e6)
    title = f"{options.megabytes:,} MB, tokenizers {tokenizers.__version__}"
    header(title, "Million tokens/s", "÷ `encode_batch`", "÷ `datasets.map`")
    for title, each in rates.items():
        others = rates["`encode_batch`"], rates["`datasets.map`, two processes"]
        row(title, spread(each, 1), *(against(each, other) for other in others))


def whole_command(inputs, output):
    """Its seconds, and the most memory that all of its processes held, with its private cluster."""
    command = [sys.executable, "-m", "raytrain", "tokenize", inputs, "-o", output]
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([*command, "--tokenizer", TOKENIZER], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(0.5)
    assert process.wait() == 0
    return time.perf_counter() - began, peak / 1e6


def growth(options):
    """The whole command, on a corpus and on ten times as much."""
    figures = {}
    for megabytes in (options.megabytes // 2, 5 * options.megabytes):
        with tempfile.TemporaryDirectory() as name:
            write_corpus(folder := Path(name), megabytes, ["jsonl.zst"])
            figures[megabytes] = whole_command(folder / "jsonl.zst", folder / "out")
    header("JSON Lines with zstd", "Seconds", "÷ the first", "Peak MB", "÷ the first")
    first = next(iter(figures.values()))
    for megabytes, (seconds, peak) in figures.items():
        ratios = f"{seconds / first[0]:.1f}", f"{peak / first[1]:.2f}"
        row(f"{megabytes:,} MB", f"{seconds:.1f}", ratios[0], f"{peak:,.0f}", ratios[1])


def main():
    offline.apply()
    measurements = {"speed": speed, "growth": growth}
    arguments = parser(__doc__, measurements)
    arguments.add_argument("--megabytes", type=int, default=1000, help="of text")
    run_chosen(measurements, arguments.parse_args())


if __name__ == "__main__":
    main()
