"""From a run's description to its running loop. `launch` trains, and `sample_only` only runs rollouts."""

import importlib
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

from agl_ray.config.load import with_overrides
from agl_ray.config.schema import UNTIL_STOPPED
from agl_ray.config.sources import check_sources, load_data
from agl_ray.config.tasks import with_images_as_urls
from agl_ray.litagent.agent import copy_agent
from agl_ray.litagent.by_source import AgentsBySource, each_agent
from agl_ray.litagent.configured import check_for_agent, with_agents_of_sources
from agl_ray.litagent.source import resolve_in_driver
from agl_ray.model.files import model_folder
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder, lasting_folder, read_json
from agl_ray.runs.history import History, Project, settings_of
from agl_ray.runs.loggers import check_loggers, logging_to_services
from agl_ray.runs.resume import nothing_to_do, open_run
from agl_ray.runs.view import FolderView
from agl_ray.store import LightningStoreClient, LightningStoreServer
from agl_ray.store.client_server import serving
from agl_ray.training.algorithm import TrainingAlgorithm, check_user_functions
from agl_ray.training.backend import Backend
from agl_ray.training.backends.local import LocalBackend
from agl_ray.training.context import RunContext, batch_progress, queue_arguments
from agl_ray.training.default_rate import with_learning_rate
from agl_ray.training.loop import train
from agl_ray.training.sources.swarm import SwarmSource
from agl_ray.training.sources.tasks import DemonstrationSource, TaskSource, check_demonstrations
from agl_ray.training.spec import RunControls, RunSpec
from agl_ray.types import InputError, RolloutMode
from agl_ray.types.training import Group
from agl_ray.utils import access
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.http import HttpServer, listen
from agl_ray.utils.imports import collector_paused


def launch(algorithm: TrainingAlgorithm, spec: RunSpec, controls: RunControls | None = None) -> RunFolder:
    """Trains to the end, or resumes the run that is in the folder. The checks go from cheap to costly."""
    controls = controls or RunControls()
    spec = with_checked_inputs(algorithm, spec)
    with _store_url(spec) as store_url, RunConsole(spec.config.train.steps, controls.output) as console:
        run = RunFolder(lasting_folder(spec.config.run.dir), spec.shares_folder)
        spec = _with_final_config(algorithm, spec, run, store_url)
        run.refuse_if_taken()
        _check_ports(spec)
        console.activity("reading the model")
        _check_models(algorithm, spec)
        spec = with_learning_rate(algorithm.checked_spec(spec), run)
        backend = (spec.backend or ray_backend)(spec, run)

        project = Project.of(spec.config, spec.worker.agent if spec.worker else None, spec.tasks, spec.val_tasks)
        settings = settings_of(spec.config.model_dump(mode="json")) | {"algorithm.class": type(algorithm).__name__}
        fresh = History(project, settings, algorithm.traits)
        if finished := nothing_to_do(run, spec.config, fresh):
            console.say(finished)
            console.say_where_the_model_is(run)
            return run
        with open_run(run, spec.config, fresh) as notes:
            _introduce(algorithm, spec, run, console, notes)
            _run_to_the_end(algorithm, spec, run, backend, console, controls)
        console.finish(read_json(run.summary), run, spec.config.train)
    return run


def sample_only(
    spec: RunSpec, console: RunConsole, group_size: int, mode: RolloutMode, run: RunFolder | None = None
) -> list[Group]:
    """Runs a group for each of the drawn `spec.tasks` on the local backend, as the run's first batch of that mode."""
    spec = replace(spec, config=with_overrides(spec.config, spec.overrides))
    backend = LocalBackend(spec, run)
    batch = backend.run_id, 1 if mode == "train" else 0, mode

    async def sample() -> list[Group]:
        await backend.store.open_batch(*batch, **queue_arguments(spec.config, spec.tasks, group_size))
        async for progress in batch_progress(backend.store, *batch):
            console.activity(f"{progress} rollouts")
            await backend.roll_out()
        for notice in await backend.store.get_notices(*batch):
            console.warn_once(notice.code, f"{notice.message} (In {notice.count} calls.)")
        return await backend.store.get_groups(*batch)

    with backend.started(console):
        return run_coroutine(sample())


def ray_backend(spec: RunSpec, run: RunFolder) -> Backend:
    from agl_ray.training.backends.ray.backend import RayBackend

    return RayBackend(spec, run)


def with_checked_inputs(algorithm: TrainingAlgorithm, spec: RunSpec) -> RunSpec:
    """Also reads the tasks that the config names, unless others were given, and adds the agents of their sources."""
    spec = with_tasks_of_config(algorithm.prepare_run(spec))
    _check_training_keys(spec)
    check_user_functions(spec.config)
    check_loggers(spec.config)
    datasets = {} if spec.swarm else {"data.train": spec.tasks}
    if spec.val_tasks is not None:
        datasets["data.val"] = spec.val_tasks
    for key, tasks in datasets.items():
        check_sources(key, tasks)
    if _has_demonstrations(algorithm, spec):
        del datasets["data.train"]  # the agent never sees them
    else:
        algorithm.checked_group_reward()
    agent = with_agents_of_sources(spec.worker.agent if spec.worker else None, spec.config, spec.folders, datasets)
    if agent is None:
        return replace(spec, worker=None)
    if not (spec.worker and spec.overrides.get("rollout.workers", spec.config.rollout.workers)) and isinstance(
        agent, AgentsBySource
    ):
        raise InputError(
            "data: a source's own agent needs the run's own workers, since an outside runner has one agent for all "
            'tasks. Leave it out, and have that agent read rollout.metadata["source"].'
        )
    assert spec.worker
    check_for_agent(resolve_in_driver(agent), datasets)
    return replace(spec, worker=replace(spec.worker, agent=agent))


def _check_training_keys(spec: RunSpec) -> None:
    train = spec.config.train
    if spec.swarm and train.max_staleness:
        raise InputError("train.max_staleness: a swarm's clients decide when to sample. Leave the key out.")
    if spec.swarm and spec.config.rollout.reward_weights:
        raise InputError("rollout.reward_weights: a swarm's clients send one number, so weigh its parts there.")
    if train.curriculum and (spec.swarm or spec.config.algorithm.group_size < 2):
        raise InputError("train.curriculum: it needs tasks of the run's own, and an algorithm.group_size of 2 or more.")
    if train.lr_schedule != "constant" and train.steps == UNTIL_STOPPED:
        raise InputError("train.lr_schedule: the rate falls until train.steps, so set that too.")
    for key in ("patience", "target_reward"):
        if getattr(train, key) is not None and (spec.val_tasks is None or not train.val_every):
            raise InputError(f"train.{key}: it goes by validation, so set data.val, and a train.val_every above 0.")


def with_tasks_of_config(spec: RunSpec) -> RunSpec:
    data = spec.config.data
    if spec.tasks is None and data and data.train and not spec.swarm:
        spec = replace(spec, tasks=load_data("data.train", data.train))
    if spec.val_tasks is None and data and data.val and not spec.swarm:
        spec = replace(spec, val_tasks=load_data("data.val", data.val))
    return replace(spec, tasks=with_images_as_urls(spec.tasks), val_tasks=with_images_as_urls(spec.val_tasks))


def _has_demonstrations(algorithm: TrainingAlgorithm, spec: RunSpec) -> bool:
    return not spec.swarm and algorithm.uses_demonstrations(spec.tasks)


def _needs_runners(algorithm: TrainingAlgorithm, spec: RunSpec) -> bool:
    return not spec.swarm and (spec.val_tasks is not None or not algorithm.uses_demonstrations(spec.tasks))


@contextmanager
def _store_url(spec: RunSpec) -> Iterator[str | None]:
    """The URL of the store that the program gave. One that is in this process is served for the run."""
    store = spec.store
    if store is None or isinstance(store, LightningStoreClient):
        yield store.server_address if store else None
        return
    if not isinstance(store, LightningStoreServer):
        store = LightningStoreServer(store, spec.store_host, spec.store_port or 0)
    with serving(store):
        yield store.endpoint


def _with_final_config(algorithm: TrainingAlgorithm, spec: RunSpec, run: RunFolder, store_url: str | None) -> RunSpec:
    """The config as the run folder records it: with the Trainer's arguments, the store and an absolute folder."""
    changes = {**spec.overrides, "run.dir": str(run.path)}
    if folder := spec.config.run.checkpoint_dir:
        changes["run.checkpoint_dir"] = str(lasting_folder(folder))
    if spec.worker is None:
        changes["rollout.workers"] = 0
    if store_url:
        changes["store.url"] = store_url
    elif spec.store_port is not None and not spec.config.store.url:
        changes["store.port"] = spec.store_port
    config = with_overrides(spec.config, changes)
    expects_agent = spec.config.rollout.workers and not (config.store.url or config.store.port)
    if spec.worker is None and expects_agent and _needs_runners(algorithm, spec):
        raise InputError(
            "agent: missing. Name the agent as module:attribute, such as my_agent:solve. "
            "For outside runners, set store.url or store.port instead. "
            'For SFT without an agent, each task must be {"messages": [...]}, and end with the assistant.'
        )
    worker = spec.worker.with_concurrency(config.rollout.concurrency) if spec.worker else None
    return replace(spec, config=config, worker=worker, samples=bool(spec.swarm) or _needs_runners(algorithm, spec))


def _check_ports(spec: RunSpec) -> None:
    if spec.config.store.port and not spec.config.store.url:
        listen(spec.store_host, spec.config.store.port, "store").close()
    listen(spec.proxy.host, spec.proxy.port, "proxy").close()


def _check_models(algorithm: TrainingAlgorithm, spec: RunSpec) -> None:
    """Reading the model refuses one that cannot be used."""
    if spec.backend or _has_demonstrations(algorithm, spec):
        _ = spec.codec  # this process will tokenise
    else:
        model_folder(spec.config.model.name, weights=False)  # on this thread, where Ctrl-C can stop a download
        with ThreadPoolExecutor(1) as pool, collector_paused():  # another process reads it, while this one imports Ray
            reading = pool.submit(lambda: spec.max_context)
            importlib.import_module("agl_ray.training.backends.ray.backend")
            reading.result()
    spec.check_images()
    algorithm.check_losses()
    if _has_demonstrations(algorithm, spec):
        check_demonstrations(spec.tasks, spec.codec)
        if spec.config.train.max_staleness:
            raise InputError("train.max_staleness: nothing is sampled for given conversations. Leave the key out.")
    for key, name in spec.memory.models.items() if spec.memory else ():
        model_folder(name, key=key)


def _introduce(
    algorithm: TrainingAlgorithm, spec: RunSpec, run: RunFolder, console: RunConsole, notes: list[str]
) -> None:
    console.say("\n".join([f"Run folder: {run.path}", *spec.notes, *notes]))
    if _has_demonstrations(algorithm, spec):
        console.say("The tasks are conversations, so their replies are trained on as given.")
    if spec.worker and not spec.samples:
        console.say("The agent does not run, since there are no validation tasks.")
    for agent in each_agent(resolve_in_driver(spec.worker.agent)) if spec.worker and spec.samples else ():
        if shared := copy_agent(agent)[1]:
            console.warn_once(f"shared {shared}", f"Rollouts share what of the agent cannot be copied: {shared}.")
    if spec.config.rollout.runtime_env and not (spec.samples and spec.config.rollout.workers):
        console.warn_once("runtime_env", "rollout.runtime_env has no effect, since this run has no workers.")
    if (spec.config.teacher.name or spec.config.teacher.demonstration) and not algorithm.teacher():
        console.warn_once("teacher", "The section `teacher` has no effect. To use it, set algorithm.name=distill.")
    if resumed_at := run.checkpoints.newest_step():
        console.say(f"The run resumes from its checkpoint of step {resumed_at} of {spec.config.train.steps}.")


def _run_to_the_end(
    algorithm: TrainingAlgorithm,
    spec: RunSpec,
    run: RunFolder,
    backend: Backend,
    console: RunConsole,
    controls: RunControls,
) -> None:
    """Raises KeyboardInterrupt if the run is stopped before its last step."""
    config = spec.config

    async def training() -> None:
        context = RunContext(config, algorithm.traits, run, backend, console, spec.val_tasks, controls.finish)
        await train_on_source(algorithm, spec, context)

    def stop_at_once() -> bool:
        if controls.finish.is_set() and not controls.began.is_set():
            raise KeyboardInterrupt  # there is nothing to save yet
        return controls.stop.is_set()

    def is_finished() -> bool:
        return run.is_finished(config.train, validating=spec.val_tasks is not None)

    if is_finished():
        return
    with (
        backend.started(console),
        _dashboard(run, console),
        logging_to_services(run, config, console),
        _sigterm_sets(controls.finish),
    ):
        run_coroutine(backend.supervise(training, controls.began.set), stop_at_once)
    if controls.finish.is_set() and not is_finished():
        if saved := run.checkpoints.newest_step():
            console.say(f"Stopped, with a checkpoint of step {saved}.")
        raise KeyboardInterrupt


async def train_on_source(algorithm: TrainingAlgorithm, spec: RunSpec, context: RunContext) -> None:
    """Chooses the source of batches, and runs the loop."""
    context.group_reward = algorithm.group_reward()
    if spec.swarm:
        with closing(SwarmSource(context, spec.swarm)) as swarm:
            await train(algorithm, swarm, context)
            await swarm.report_evaluations()  # those that ended during the last step
        return
    if _needs_runners(algorithm, spec) and spec.config.rollout.workers == 0:
        url = spec.config.store.url or context.run.url_of("store")
        context.console.say(f"Rollouts wait for outside runners: agl runner AGENT --store {url}")
    if _has_demonstrations(algorithm, spec):
        await train(algorithm, DemonstrationSource(context, spec.tasks, spec.codec), context)
    else:
        await train(algorithm, TaskSource(context, spec.tasks, algorithm.prepare_task), context)


@contextmanager
def _dashboard(run: RunFolder, console: RunConsole) -> Iterator[None]:
    from agl_ray.dashboard import dashboard_app

    app = dashboard_app([FolderView(run.path)], access.token() or run.own_token())
    server = HttpServer(app, LOOPBACK, 0, "dashboard")
    try:
        run.register("dashboard", 0, server.url)
        console.say(f"Dashboard: {access.link(server.url, run.own_token())}")
        yield
    finally:
        server.stop()


@contextmanager
def _sigterm_sets(event: threading.Event) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda *_: event.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
