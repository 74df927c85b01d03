"""The commands and their exit codes. The longer ones have a module of their own.

Each imports what it needs when it runs, so that `--help` is quick.
"""

import json
import os
import re
import secrets
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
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
_STORE_FILE = "agl-store.db"
ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Such as train.lr=1e-5.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Host = Annotated[str, typer.Option(help="Beyond loopback it needs AGL_TOKEN.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]


def _command(name: str, resumable: bool = False) -> Callable[[Callable[..., None]], object]:
    return lambda function: app.command(name)(_exit_codes(resumable)(function))


@contextmanager
def _exit_codes(resumable: bool) -> Iterator[None]:
    from agl_ray.types import InputError, RunError
    from agl_ray.utils.logs import printable

    try:
        yield
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        if not resumable:
            raise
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


@_command("init")
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")]) -> None:
    """Start a project: a small agent, its tasks and a config."""
    from agl_ray.types import InputError

    starter = Path(__file__).with_name("starter")
    tasks = [json.dumps({"name": str(number)}) + "\n" for number in range(1024)]
    run_dir = json.dumps(f"runs/{folder.resolve().name}".replace("${", "\\${"), ensure_ascii=False)
    files = {
        "agent.py": (starter / "agent.py").read_text(),
        "config.yaml": (starter / "config.yaml").read_text().replace("runs/starter", run_dir),
        "train.jsonl": "".join(tasks[:1000]),
        "val.jsonl": "".join(tasks[1000:]),
    }
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise InputError(f"{folder} already has {', '.join(taken)}. Nothing was written. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}. Name another folder.") from None
    config = shlex.quote(str(folder / "config.yaml"))
    print(f"Wrote {', '.join(files)} in {folder}. Next:")
    print(f"  agl dev {config}      # a few rollouts, in full\n  agl train {config}")


@_command("dev")
def dev(
    config_file: ConfigArgument,
    overrides: Overrides = None,
    count: Annotated[int, typer.Option("-n", "--count", min=1, max=1024, help="Tasks. Each gets a group.")] = 4,
) -> None:
    """Run a few rollouts, and show them in full. Nothing is trained or kept."""
    from agl_ray.cli.dev import try_out

    try_out(config_file, overrides or [], count)


@_command("train", resumable=True)
def train(config_file: ConfigArgument, overrides: Overrides = None) -> None:
    """Train an agent. The same run.dir again resumes the run."""
    from agl_ray.utils.imports import collector_paused

    with collector_paused():
        from agl_ray.cli.inputs import read_algorithm, training_tasks
        from agl_ray.config.load import search_folders
        from agl_ray.execution import ClientServerExecutionStrategy
        from agl_ray.litagent.configured import agent_of
        from agl_ray.trainer import Trainer

    algorithm = read_algorithm(config_file, overrides or [])
    config, tasks = algorithm.config, training_tasks(algorithm)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `ray job stop` ends a run as Ctrl-C does
    trainer = Trainer(algorithm=algorithm, strategy=ClientServerExecutionStrategy("both"))
    trainer.fit(agent_of(config, search_folders(config_file)), tasks)


@_command("serve", resumable=True)
def serve(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[CONFIG] KEY=VALUE", help="Without a config, it waits for a job.")
    ] = None,
    port: Port = 10086,
    host: Host = "127.0.0.1",
) -> None:
    """Train on the episodes that swarm clients bring."""
    from agl_ray.cli.serve import serve_swarm

    overrides = list(arguments or ())
    named = bool(overrides) and not re.match(r"\+*[\w.]+=", overrides[0])
    serve_swarm(Path(overrides.pop(0)) if named else None, overrides, host, port)


@_command("plan")
def plan(
    config_file: ConfigArgument,
    gpus: Annotated[int, typer.Option(min=1, max=4096, help="How many GPUs the run may use.")],
    gpu_memory: Annotated[float, typer.Option(metavar="GB", min=1, max=4096, help="The memory of each.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show the layout and memory that a run would have on GPUs. It needs no GPU and no weights."""
    from agl_ray.cli.plan import show_plan

    show_plan(config_file, overrides or [], gpus, gpu_memory, as_json)


@_command("status")
def status(run: RunArgument, as_json: AsJson = False) -> None:
    """Show a run's state, step and processes."""
    from agl_ray.cli.explain import describe_status
    from agl_ray.runs.view import FolderView

    report = FolderView(run).status()
    print(json.dumps(report) if as_json else describe_status(report))


@_command("explain")
def explain(
    run: RunArgument,
    rollout: Annotated[str | None, typer.Option(metavar="ID", help="Show this rollout in full instead.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say why a run is not learning, or is slow."""
    from agl_ray.cli.explain import explain_run

    explain_run(run, rollout, as_json)


@_command("dashboard")
def dashboard(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders. Several can be compared.")],
    port: Port = 4748,
    host: Host = "127.0.0.1",
) -> None:
    """Serve the web page of live or finished runs."""
    from agl_ray.dashboard import dashboard_app
    from agl_ray.runs.view import FolderView
    from agl_ray.utils import access
    from agl_ray.utils.http import HttpServer

    own_token = None if access.token() else secrets.token_hex(24)
    pages = dashboard_app(list(map(FolderView, runs)), access.token() or own_token)
    server = HttpServer(pages, host, port, "dashboard")
    server.run_until_stopped(f"The dashboard is at {access.link(server.url, own_token)}")


@_command("eval")
def score(
    source: Annotated[Path, typer.Argument(metavar="CONFIG_OR_RUN", help="A run is scored at its newest checkpoint.")],
    overrides: Overrides = None,
    tasks: Annotated[str | None, typer.Option(metavar="FILE", help="In place of data.val.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many tasks of each source.")] = None,
    samples: Annotated[int, typer.Option("-k", "--samples", min=1, max=1024, help="Tries at each task.")] = 1,
    pass_reward: Annotated[float, typer.Option(help="The least reward that passes, for pass@k.")] = 1.0,
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Its checkpoint. 0 is the starting model.")] = None,
    hosted: Annotated[str | None, typer.Option(metavar="MODEL", help="A hosted model, by its LiteLLM name.")] = None,
    api_base: Annotated[str | None, typer.Option(metavar="URL", help="Where the hosted model is.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For its rollouts. Unset, a new one in evals/.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a base model, a checkpoint or a hosted model."""
    from agl_ray.cli.evaluate import Evaluation, describe, evaluate
    from agl_ray.cli.export import read_step

    # What the agent or a library prints must not mix with the report.
    with redirect_stdout(sys.stderr):
        evaluation = Evaluation(tasks, limit, samples, pass_reward, read_step(step), hosted, api_base, out)
        report = evaluate(source, overrides or [], evaluation)
    print(describe(report, as_json))


@_command("compare")
def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="A run, or the folder of an evaluation.")],
    b: Annotated[
        Path | None, typer.Argument(metavar="[B]", help="Another. Unset, A's best against its step 0.")
    ] = None,
    step_a: Annotated[int | None, typer.Option(metavar="N", min=0, help="A validated step, and not the best.")] = None,
    step_b: Annotated[int | None, typer.Option(metavar="N", min=0, help="Likewise, of B.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether B is better than A on the same tasks, and which tasks changed."""
    from agl_ray.cli.compare import compare

    compare(a, b, step_a, step_b, as_json)


@_command("host")
def host_model(
    source: Annotated[str, typer.Argument(metavar="MODEL_OR_RUN", help="A model's folder or hub name, or a run.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Such as sampler.max_context=4096.")
    ] = None,
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Another checkpoint than the newest.")] = None,
    port: Port = 8000,
    host: Host = "127.0.0.1",
) -> None:
    """Serve a model to OpenAI's and Anthropic's clients. Nothing is trained or recorded."""
    from agl_ray.utils.imports import collector_paused

    with collector_paused():
        from agl_ray.cli.export import read_step
        from agl_ray.cli.host import serve_model

    serve_model(source, overrides or [], read_step(step), host, port)


@_command("export")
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
    """Write a run's model as a Hugging Face folder, or its rollouts or chats."""
    from agl_ray.cli.export import export_run, read_step

    export_run(run, model, rollouts, adapter, chats, read_step(step))


@_command("store")
def store(
    port: Port = 4747,
    db: Annotated[Path | None, typer.Option(metavar="FILE", help="The SQLite file.", show_default=_STORE_FILE)] = None,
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
    from agl_ray.store import SqliteLightningStore
    from agl_ray.store.mongo import NO_MONGO
    from agl_ray.store.routes import store_app
    from agl_ray.types import InputError
    from agl_ray.utils.http import HttpServer, listen
    from agl_ray.utils.logs import setup_logging

    setup_logging(log_level, color=False)
    if n_workers != 1 or tracker:
        print("--n-workers and --tracker are ignored: the store is one process, and has no trackers.", file=sys.stderr)
    if mongo_uri or backend == "mongo":
        raise InputError(f"--backend: {NO_MONGO}")
    if backend not in ("sqlite", "memory"):
        raise InputError("--backend: it must be sqlite or memory.")
    if backend == "memory" and db:
        raise InputError("--db: a store in memory has no file. Leave out --db or --backend.")
    listen(host, port, "store").close()  # before a file is made
    path = None if backend == "memory" else (db or Path(_STORE_FILE)).absolute()
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--db: {db} cannot be made: {error.strerror}. Name another file.") from None
    with closing(SqliteLightningStore(path or ":memory:")) as opened:
        server = HttpServer(store_app(opened, cors_origin or []), host, port, "store")
        server.run_until_stopped(f"The store is at {server.url}, and keeps its data in {path or 'memory only'}")


@_command("runner")
def runner(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="module:attribute or file.py:attribute.")],
    store: Annotated[str, typer.Option(metavar="URL", help="The store.")] = "http://127.0.0.1:4747",
    count: Annotated[int, typer.Option("-n", "--n-runners", min=1, max=1024, help="Processes.")] = 1,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Rollouts in flight in each.")] = 32,
) -> None:
    """Run an agent on a store's queue, without Ray, until stopped."""
    from agl_ray.litagent.source import AgentName, resolve_agent
    from agl_ray.runner import LitAgentRunner
    from agl_ray.runner.pool import ForkedWorker, WorkerPool, WorkerSpec
    from agl_ray.store import LightningStoreClient
    from agl_ray.tracer import AgentOpsTracer
    from agl_ray.utils.logs import setup_logging

    client = LightningStoreClient(store)
    resolved = resolve_agent(AgentName(agent, (Path.cwd(),)))
    spec = WorkerSpec(resolved, LitAgentRunner(AgentOpsTracer(), concurrency=concurrency))
    setup_logging(color=False)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    url = client.server_address
    print(f"Running {agent} for {url}: processes {count}, rollouts in each {concurrency}.", flush=True)
    pool = WorkerPool(lambda _: ForkedWorker(spec, client, None), count, client)
    with suppress(KeyboardInterrupt), pool.running(grace_s=0):
        pool.finished.wait()
