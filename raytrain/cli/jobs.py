"""The commands that take a job or a model: `launch`, its checks, `export` and `models`."""

import contextlib
import json
import sys
from typing import Annotated

import typer

import raytrain
from raytrain.cli.options import (
    Address,
    AllowChanges,
    AsJson,
    Job,
    Overrides,
    leave_accelerators_alone,
    say,
)

Resume = Annotated[
    str | None, typer.Option(metavar="PATH", help="Continue this checkpoint or run in full.")
]


def launch(
    job: Job,
    overrides: Overrides = None,
    address: Address = None,
    resume: Resume = None,
    allow_changes: AllowChanges = False,
    local: Annotated[
        bool, typer.Option("--local", help="Train in this process, without Ray.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the resolved config and stop.")
    ] = False,
) -> None:
    """Train a job, or resume it if its run has checkpoints."""
    if not local:
        leave_accelerators_alone()
    config = raytrain.load_config(job, overrides or ())
    if dry_run:
        config.pretty_print()
    else:
        raytrain.launch(config, address, local=local, resume=resume, allow_changes=allow_changes)


def doctor(
    job: Job,
    overrides: Overrides = None,
    address: Address = None,
    resume: Resume = None,
    allow_changes: AllowChanges = False,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds that each check may take.")] = 120,
    as_json: AsJson = False,
) -> None:
    """Check the hosts that a job would get, without training. Exits with 1 on a problem."""
    leave_accelerators_alone()
    with contextlib.redirect_stdout(sys.stderr):  # What the job prints is not the report.
        config = raytrain.load_config(job, overrides or ())

        from raytrain.doctor.checkup import examine
        from raytrain.doctor.findings import describe_report

        report = examine(config, address, timeout, say, resume=resume, allow_changes=allow_changes)
    print(json.dumps(report, indent=2) if as_json else describe_report(report))
    raise typer.Exit(1 if report["problems"] else 0)


def drill(
    job: Job,
    overrides: Overrides = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="FAULTS", help="Some of: worker,freeze,node,drain,resize,driver."),
    ] = None,
    steps: Annotated[int, typer.Option(help="Steps in each run.")] = 40,
    as_json: AsJson = False,
) -> None:
    """Inject failures into a job, on this machine. Exits with 1 if one changes the result."""
    from raytrain.drill.runner import CLOSE, IDENTICAL, SKIPPED, run_drill
    from raytrain.views.drill import drill_report

    leave_accelerators_alone()
    faults = [name.strip() for names in only or () for name in names.split(",")]
    rows = run_drill(job, overrides or (), faults, steps, say)
    passed = all(row["verdict"] in (IDENTICAL, CLOSE, SKIPPED) for row in rows)
    report = {"passed": passed, "faults": rows}
    print(json.dumps(report, indent=2) if as_json else drill_report(rows))
    raise typer.Exit(0 if passed else 1)


def plan(
    job: Job,
    overrides: Overrides = None,
    as_json: AsJson = False,
    compile: Annotated[
        bool, typer.Option("--compile", help="Also compile the step for the job's TPUs or GPUs.")
    ] = False,
) -> None:
    """Show a job's shardings and its memory on each device, without the cluster."""
    leave_accelerators_alone()
    config = raytrain.load_config(job, overrides or ())

    from raytrain.plan.estimate import make_compiled_plan, make_plan
    from raytrain.plan.text import describe_plan

    result = make_compiled_plan(config) if compile else make_plan(config)
    print(json.dumps(result, indent=2) if as_json else describe_plan(result))


def export(
    checkpoint: Annotated[str, typer.Argument(help="A step, a checkpoints folder or a run.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder, or a URL.")
    ],
    ema: Annotated[bool, typer.Option("--ema", help="Export the first moving average.")] = False,
    ema_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Export this moving average.")
    ] = None,
    format: Annotated[
        str,
        typer.Option(
            help="safetensors; peft for LoRA adapters alone; jax for a jax.export function."
        ),
    ] = "safetensors",
    dtype: Annotated[
        str, typer.Option(help="The weights' type: float32, bfloat16 or float16.")
    ] = "float32",
    job: Annotated[
        str | None,
        typer.Option("--job", metavar="JOB", help="The job file, if it defines the model."),
    ] = None,
    input_shape: Annotated[
        str | None, typer.Option(metavar="SHAPE", help="jax: such as 1,128, or batch,128.")
    ] = None,
    input_dtype: Annotated[
        str | None, typer.Option(help="jax: by default int32 for a decoder, else float32.")
    ] = None,
    platform: Annotated[
        str | None, typer.Option(help="jax: any of cpu,cuda,rocm,tpu. By default cpu.")
    ] = None,
) -> None:
    """Write a checkpoint's weights for use elsewhere. By default, adapters are merged."""
    leave_accelerators_alone()
    from raytrain.export.command import export_checkpoint

    folder, step, files = export_checkpoint(
        checkpoint,
        output,
        ema=ema_name or ema,
        format=format,
        dtype=dtype,
        job=job,
        input_shape=input_shape,
        input_dtype=input_dtype,
        platform=platform,
    )
    print(f"Wrote {folder}: {', '.join(sorted(files))}\nIt holds step {step}.")


def models(
    job: Annotated[str | None, typer.Argument(help="A job whose own models to list too.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the registered models."""
    leave_accelerators_alone()
    from raytrain.models.registry import default_loss, get_module_registration, registered_modules
    from raytrain.views.tables import table

    if job:
        model = raytrain.load_config(job).model
        chosen = model.kwargs if model else {}
        if ":" in str(chosen.get("type")) and "task" in chosen:
            get_module_registration(chosen["task"], chosen["type"])  # Imports its module.
    rows = [
        {
            "task": entry.task_type.value,
            "type": entry.model_type,
            "class": entry.module.__name__,
            "config": entry.config.__name__,
            "loss": getattr(default_loss(entry.module), "__name__", None),
        }
        for entry in registered_modules()
    ]
    cells = ([cell or "-" for cell in row.values()] for row in rows)
    print(json.dumps(rows, indent=2) if as_json else table(list(rows[0]), cells))
