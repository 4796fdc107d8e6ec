"""Tokenizes a corpus into a folder: the driver's steps, from the inputs to the manifest."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from raytrain.data.corpus.encoder import describe_counts
from raytrain.data.corpus.folders import record_files
from raytrain.data.corpus.reader import Piece
from raytrain.data.corpus.recipe import choose_recipe
from raytrain.data.corpus.record import ReadOptions
from raytrain.data.corpus.texts import TextReader
from raytrain.data.files import DataFile, Finder, Path, Paths
from raytrain.data.split import SIDES
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import ConfigError, RaytrainError
from raytrain.records.formatting import count
from raytrain.storage.location import Location
from raytrain.tokenizing import output
from raytrain.tokenizing.plan import Job, Part, make_parts
from raytrain.tokenizing.progress import Progress
from raytrain.tokenizing.receipts import Receipt
from raytrain.tokenizing.worker import Worker

Say = Callable[[str], None]
Runner = Callable[
    [Callable[..., Worker], Sequence[Part]], Generator[tuple[Part, Receipt], None, None]
]
"""Given how to make a worker, does the parts in any order."""


def prepare(
    paths: Paths,
    folder: Path,
    tokenizer: Path | None = None,
    *,
    options: ReadOptions | None = None,
    validation_fraction: float = 0.0,
    storage_options: Mapping[str, Any] | None = None,
    **fields: Any,
) -> tuple[Job, list[DataFile]]:
    """The job and its inputs. Mistakes that show in the first record are refused here."""
    if not 0 <= validation_fraction <= 0.5:
        raise ConfigError(f"--validation-fraction must be 0 to 0.5, not {validation_fraction}.")
    place, options = Location(folder, storage_options), options or ReadOptions()

    def outside_output(files: list[Location]) -> list[Location]:
        return record_files([f for f in files if not f.url.startswith(f"{place.url}/")])

    found = Finder("tokenize", storage_options).find(paths, outside_output)
    inputs = [file for file in found if not file.location.url.startswith(f"{place.url}/")]
    if not inputs:
        raise ConfigError(f"-o: the inputs are in {place}. Name a new folder.")
    recipe = choose_recipe(inputs, options, **fields)
    job = Job(place, Tokenizer(tokenizer, storage_options), recipe, options, validation_fraction)
    _ = job.settings, job.tokenizer.vocab_size  # Its files are read here, for all workers.
    reader = TextReader(recipe, options, job.tokenizer)
    reader.check()
    list(itertools.islice(reader.read(Piece(inputs[0])), 1))
    return job, inputs


def tokenize(job: Job, inputs: Sequence[DataFile], run: Runner, say: Say) -> dict[str, Any]:
    """Do what is missing in the job's folder, and return its manifest."""
    parts = make_parts(inputs, job.options)
    receipts = output.begin(job, inputs, parts)
    missing = [part for part in parts if not receipts[part.number].is_done]
    done = f", of which {len(parts) - len(missing):,} are done already" * (missing != parts)
    say(
        f"Tokenizing the {job.recipe.kind} of {count(len(inputs), 'file')} with {job.tokenizer}, "
        f"in {count(len(parts), 'part')}{done}."
    )
    if missing:
        results = run(functools.partial(Worker, job), missing)
        try:
            with Progress(job, parts, receipts, say) as progress, contextlib.closing(results):
                for part, receipt in results:
                    progress.update(part, receipt)
        except RaytrainError as error:
            kept = "\nWhat is finished is kept, and the same command does the rest."
            raise type(error)(f"{error}{kept * any(r.rounds for r in receipts)}") from None
    return output.finish(job, receipts)


def describe(folder: Location, manifest: Mapping[str, Any]) -> str:
    """The summary of a finished folder, for the console."""
    lines = [f"{folder} is finished. Its tokens are {manifest['dtype']}."]
    for name in SIDES if manifest["validation_fraction"] else SIDES[:1]:
        side = manifest[name]
        share = side["predicted"] / max(side["tokens"], 1)
        lines.append(
            f"  {name}: {side['documents']:,} {manifest['kind']}, {side['tokens']:,} tokens"
            + f" ({share:.0%} predicted)" * manifest["loss_mask"]
            + f", {count(len(side['shards']), 'shard')}"
        )
    return "\n".join(filter(None, [*lines, describe_counts(manifest["kind"], manifest["counts"])]))
