"""The commands and their exit codes. Each imports what it needs when it runs, so that `--help` is quick."""

import json
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from agl_ray import __version__

app = typer.Typer(
    help="Reinforcement learning for any LLM agent, native to Ray.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Such as train.lr=1e-5.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Host = Annotated[str, typer.Option(help="Beyond loopback it needs AGL_TOKEN.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]


@contextmanager
def _exit_codes() -> Iterator[None]:
    from agl_ray.types import InputError, RunError
    from agl_ray.utils.logs import printable

    try:
        yield
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        with _exit_codes():
            yield
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes the run.", file=sys.stderr)
        raise typer.Exit(128 + signal.SIGINT) from None


def _show_version(asked: bool) -> None:
    if asked:
        print(f"agl-ray {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")]) -> None:
    """Start a project: a small agent, its tasks and a config."""
    from agl_ray.cli.init import start_project

    with _exit_codes():
        start_project(folder)


@app.command()
def dev(
    config_file: ConfigArgument,
    overrides: Overrides = None,
    count: Annotated[int, typer.Option("-n", "--count", min=1, max=1024, help="Tasks. Each gets a group.")] = 4,
) -> None:
    """Run a few rollouts, and show them in full. Nothing is trained or kept."""
    from agl_ray.cli.dev import try_out

    with _exit_codes():
        try_out(config_file, overrides or [], count)


@app.command()
def train(config_file: ConfigArgument, overrides: Overrides = None) -> None:
    """Train an agent. The same run.dir again resumes the run."""
    from agl_ray.cli.train import train_from_file

    with _resumable():
        train_from_file(config_file, overrides or [])


@app.command()
def serve(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG] KEY=VALUE", help="Without a config, it waits for a job."),
    ] = None,
    port: Port = 10086,
    host: Host = "127.0.0.1",
) -> None:
    """Train on the episodes that swarm clients bring."""
    from agl_ray.cli.serve import serve_swarm

    overrides = list(arguments or ())
    named = overrides and not re.match(r"\+*[\w.]+=", overrides[0])
    with _resumable():
        serve_swarm(Path(overrides.pop(0)) if named else None, overrides, host, port)


@app.command()
def status(run: RunArgument, as_json: AsJson = False) -> None:
    """Show a run's state, step and processes."""
    from agl_ray.cli.show import describe_status
    from agl_ray.runs.view import FolderView

    with _exit_codes():
        report = FolderView(run).status()
    print(json.dumps(report) if as_json else describe_status(report))


@app.command()
def explain(
    run: RunArgument,
    rollout: Annotated[str | None, typer.Option(metavar="ID", help="Show this rollout in full instead.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say why a run is not learning, or is slow."""
    from agl_ray.cli.explain import explain_run

    with _exit_codes():
        explain_run(run, rollout, as_json)


@app.command()
def dashboard(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders. Several can be compared.")],
    port: Port = 4748,
    host: Host = "127.0.0.1",
) -> None:
    """Serve the web page of live or finished runs."""
    from agl_ray.cli.dashboard import serve_dashboard

    with _exit_codes():
        serve_dashboard(runs, host, port)


@app.command("eval")
def score(
    source: Annotated[Path, typer.Argument(metavar="CONFIG_OR_RUN", help="A run is scored at its newest checkpoint.")],
    overrides: Overrides = None,
    tasks: Annotated[str | None, typer.Option(metavar="FILE", help="In place of data.val.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many tasks.")] = None,
    samples: Annotated[int, typer.Option("-k", "--samples", min=1, max=1024, help="Tries at each task.")] = 1,
    pass_reward: Annotated[float, typer.Option(help="The least reward that passes, for pass@k.")] = 1.0,
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Its checkpoint. 0 is the starting model.")] = None,
    hosted: Annotated[str | None, typer.Option(metavar="MODEL", help="A hosted model, by its LiteLLM name.")] = None,
    api_base: Annotated[str | None, typer.Option(metavar="URL", help="Where the hosted model is.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a base model, a checkpoint or a hosted model."""
    from agl_ray.cli.evaluate import Evaluation, describe, evaluate
    from agl_ray.cli.export import read_step

    # What the agent or a library prints must not mix with the report.
    with _exit_codes(), redirect_stdout(sys.stderr):
        evaluation = Evaluation(tasks, limit, samples, pass_reward, read_step(step), hosted, api_base)
        report = evaluate(source, overrides or [], evaluation)
    print(describe(report, as_json))


@app.command()
def export(
    run: RunArgument,
    model: Annotated[Path | None, typer.Option(metavar="DIR", help="The newest checkpoint's model.")] = None,
    adapter: Annotated[Path | None, typer.Option(metavar="DIR", help="Only its LoRA adapter, for peft.")] = None,
    rollouts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Every rollout with its tokens, as JSON lines or .parquet.")
    ] = None,
    chats: Annotated[Path | None, typer.Option(metavar="FILE", help="Training conversations, as JSON lines.")] = None,
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Another checkpoint than the newest.")] = None,
) -> None:
    """Write a run's model as a Hugging Face folder, or its rollouts."""
    from agl_ray.cli.export import export_run, read_step

    with _exit_codes():
        export_run(run, model, rollouts, adapter, chats, read_step(step))


@app.command()
def store(
    port: Port = 4747,
    db: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The SQLite file.", show_default="agl-store.db")
    ] = None,
    host: Host = "127.0.0.1",
    backend: Annotated[str, typer.Option(help="sqlite, or memory to keep nothing.")] = "sqlite",
    cors_origin: Annotated[list[str] | None, typer.Option(help="An origin whose web pages may use the store.")] = None,
    log_level: Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR"], typer.Option(case_sensitive=False)] = "INFO",
    # Agent Lightning's, so that its command lines run or get a reason.
    mongo_uri: Annotated[str | None, typer.Option(hidden=True)] = None,
    n_workers: Annotated[int, typer.Option(hidden=True)] = 1,
    tracker: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve the store alone, without Ray."""
    from agl_ray.cli.store import serve_store
    from agl_ray.utils.logs import setup_logging

    setup_logging(log_level, color=False)
    if n_workers != 1 or tracker:
        print("--n-workers and --tracker are ignored: the store is one process, and has no trackers.", file=sys.stderr)
    with _exit_codes():
        serve_store(host, port, db, "mongo" if mongo_uri else backend, cors_origin or [])


@app.command()
def runner(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="module:attribute or file.py:attribute.")],
    store: Annotated[str, typer.Option(metavar="URL", help="The store.")] = "http://127.0.0.1:4747",
    count: Annotated[int, typer.Option("-n", "--n-runners", min=1, max=1024, help="Processes.")] = 1,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Rollouts in flight in each.")] = 32,
) -> None:
    """Run an agent on a store's queue, without Ray, until stopped."""
    from agl_ray.cli.runner import run_runners

    with _exit_codes():
        run_runners(agent, store, count, concurrency)
