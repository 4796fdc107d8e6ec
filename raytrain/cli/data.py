"""The commands for a job's data: `tokenize` and `data`."""

import contextlib
import functools
import json
import signal
import sys
from typing import Annotated

import typer

import raytrain
from raytrain.cli.options import Address, AsJson, Job, Overrides, leave_accelerators_alone, say
from raytrain.errors import ConfigError, RunStopped


def _field(what: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="NAME", help=f"The field with {what}.")


def tokenize(
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Files, folders, patterns or URLs.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FOLDER", help="On a disk or in a bucket.")
    ],
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="NAME[@REVISION] on the Hub, or a folder. Else bytes."),
    ] = None,
    text_field: Annotated[str | None, _field("a document")] = None,
    messages_field: Annotated[str | None, _field("a conversation")] = None,
    prompt_field: Annotated[str | None, _field("a prompt")] = None,
    completion_field: Annotated[str | None, _field("its completion")] = None,
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE", help="In place of the tokenizer's own.")
    ] = None,
    chat_template_kwargs: Annotated[
        str, typer.Option(metavar="JSON", help="An object of variables for the template.")
    ] = "{}",
    validation_fraction: Annotated[
        float, typer.Option(help="The share of the documents to hold out.")
    ] = 0.0,
    format: Annotated[
        str | None, typer.Option(help="text, json, csv, or tsv without quoting. Else by the name.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="Of text that is not Unicode.")] = None,
    max_record_size: Annotated[
        int | None, typer.Option(help="In characters. By default 67,108,864.")
    ] = None,
    storage_options: Annotated[
        str, typer.Option(metavar="JSON", help="credentials, endpoint, region, or fsspec's own.")
    ] = "{}",
    workers: Annotated[
        int | None, typer.Option(min=1, help="At most this many at once. Else one for each CPU.")
    ] = None,
    address: Address = None,
) -> None:
    """Tokenize a corpus into a folder for TokenSource. Run it again to go on after a kill."""
    from raytrain.cluster.connect import prepare_environment
    from raytrain.cluster.ray_data import map_on_ray
    from raytrain.data.corpus.record import MAX_RECORD_SIZE, ReadOptions
    from raytrain.tokenizing import command

    prepare_environment(address)
    limit = MAX_RECORD_SIZE if max_record_size is None else max_record_size
    job, files = command.prepare(
        inputs,
        output,
        tokenizer,
        options=ReadOptions(format, encoding, limit),
        validation_fraction=validation_fraction,
        storage_options=_object(storage_options, "--storage-options"),
        text_field=text_field,
        messages_field=messages_field,
        prompt_field=prompt_field,
        completion_field=completion_field,
        chat_template=chat_template,
        chat_template_kwargs=_object(chat_template_kwargs, "--chat-template-kwargs"),
    )

    def stop(number: int, frame: object) -> None:
        raise KeyboardInterrupt(number)

    signal.signal(signal.SIGTERM, stop)
    try:
        run = functools.partial(map_on_ray, address=address, workers=workers)
        print(command.describe(job.folder, command.tokenize(job, files, run, say)))
    except KeyboardInterrupt as interrupt:
        number = next(iter(interrupt.args), signal.SIGINT)
        raise RunStopped("Stopped. The same command does the rest.", number) from None


def _object(text: str, flag: str) -> dict[str, object]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ConfigError(f'{flag} takes a JSON object, such as \'{{"name": "value"}}\'.')


def data(
    job: Job,
    overrides: Overrides = None,
    examples: Annotated[int, typer.Option(min=0, help="How many to show of each source.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Show what a job will be trained on, without the cluster."""
    leave_accelerators_alone()
    with contextlib.redirect_stdout(sys.stderr):  # What the job prints is not the report.
        config = raytrain.load_config(job, overrides or ())

        from raytrain.plan.data_preview import preview
        from raytrain.plan.data_text import describe_preview

        report = preview(config, examples)
    print(json.dumps(report, indent=2) if as_json else describe_preview(report))
    raise typer.Exit(1 if report["problems"] else 0)
