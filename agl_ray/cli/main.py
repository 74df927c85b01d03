"""The commands and their exit codes. Each imports what it needs when it runs, so that `--help` is quick."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Reinforcement learning for any LLM agent, native to Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]


@contextmanager
def _exit_codes() -> Iterator[None]:
    from agl_ray.loop.terminal import printable
    from agl_ray.types import InputError, RunError

    try:
        yield
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


@app.command()
def train(
    config_file: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.lr=1e-5.")
    ] = None,
) -> None:
    """Train an agent. The same run.dir again resumes the run."""
    from agl_ray.cli.train import train_from_file

    try:
        with _exit_codes():
            train_from_file(config_file, overrides or [])
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes the run.", file=sys.stderr)
        raise typer.Exit(128 + signal.SIGINT) from None


@app.command()
def status(run: RunArgument, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show a run's state, step and processes."""
    from agl_ray.cli.status import describe, read_status

    with _exit_codes():
        report = read_status(run)
    print(json.dumps(report) if as_json else describe(report))


@app.command()
def export(
    run: RunArgument,
    model: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the newest checkpoint's model.")] = None,
    rollouts: Annotated[Path | None, typer.Option(metavar="FILE", help="Write every rollout, as JSON lines.")] = None,
) -> None:
    """Write a run's model as a Hugging Face folder, or its rollouts with their tokens."""
    from agl_ray.cli.export import export_run

    with _exit_codes():
        export_run(run, model, rollouts)
