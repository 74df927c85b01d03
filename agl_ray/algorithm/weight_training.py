"""What the algorithms that train weights share: check the inputs, start the backend, run the loop."""

import copy
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import TYPE_CHECKING, Any

from agl_ray.algorithm.base import Algorithm
from agl_ray.algorithm.empo2.algorithm import Explorations
from agl_ray.algorithm.hosting import Hosting, agent_match_of
from agl_ray.algorithm.plugins import check_plugins, own_advantages
from agl_ray.config import Config, ConfigSource, load_config
from agl_ray.config.load import read_tree
from agl_ray.config.tasks import check_for_agent, check_tasks, load_tasks
from agl_ray.execution import serving
from agl_ray.litagent.agent import copy_agent
from agl_ray.litagent.imports import resolve_in_driver
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder, lasting_folder, read_json
from agl_ray.runs.history import Project
from agl_ray.runs.loggers import check_loggers, logging_to_services
from agl_ray.runs.resume import launch, nothing_to_do
from agl_ray.runs.view import FolderView
from agl_ray.store import LightningStoreClient, LightningStoreServer
from agl_ray.training.backends.base import Backend, Plan
from agl_ray.training.batches import Batches, Demonstrate
from agl_ray.training.loop import train
from agl_ray.training.rl.advantages import Advantages
from agl_ray.training.rl.updates import Update, plan_updates
from agl_ray.training.sources.swarm import Episodes
from agl_ray.types import Dataset, InputError
from agl_ray.types.training import Group
from agl_ray.utils import access
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.http import HttpServer
from agl_ray.utils.imports import collector_paused

if TYPE_CHECKING:
    from agl_ray.model.chat import ChatCodec

_FIXED_LENGTH = 512  # only a scale, for the aggregation of that name
_BatchesFrom = Callable[[Backend, RunConsole], AbstractContextManager[Batches]]


class WeightTraining(Algorithm, ABC):
    config: Config
    notes: Sequence[str] = ()  # shown as the run starts
    shares_folder = False  # whether `run.dir` may hold the user's own files

    @abstractmethod
    def advantages(self, groups: Sequence[Group]) -> Advantages:
        """The rollouts to train on."""

    def _load(self, config: ConfigSource, name: str) -> Config:
        """The class names the algorithm. A file that names the default one serves every class."""
        section = read_tree(config).get("algorithm")
        written = section.get("name", name) if isinstance(section, dict) else name
        if written not in (name, "grpo"):
            raise InputError(
                f"algorithm.name: the config says {written}, but the class is {type(self).__name__}. "
                "Use the class of that name, or leave the key out."
            )
        if written != name:
            self.notes = [f"The algorithm is {type(self).__name__}, the class, in place of the config's grpo."]
        return load_config(config, [f"algorithm.name={name}"])

    def assign_credit(self, groups: Sequence[Group]) -> list[Update]:
        config = self.config
        advantages = own_advantages(config, groups) if config.algorithm.advantage else self.advantages(groups)
        shape = config.train.mini_batches, config.train.epochs, config.sampler.max_tokens or _FIXED_LENGTH
        return plan_updates(advantages, config.algorithm.aggregation, *shape)

    def with_steps(self, steps: int) -> "WeightTraining":
        other = copy.copy(self)
        other.config = load_config(self.config, [f"train.steps={steps!r}"])
        return other

    def run(self, train_dataset: Dataset[Any] | None = None, val_dataset: Dataset[Any] | None = None) -> None:
        """Trains without a Trainer, and so with outside runners."""
        match = agent_match_of(self._adapter)
        hosting = Hosting(store=self._store, proxy=self._llm_proxy, agent_match=match)
        self.train_weights(hosting, train_dataset, val_dataset)

    def train_weights(self, hosting: Hosting, tasks: Any, val_tasks: Any) -> RunFolder:
        # The checks go from cheap to costly, and so do the imports.
        own_tasks = hosting.state is None
        _check_config(self.config, own_tasks)
        if own_tasks and (data := self.config.data):
            tasks = load_tasks("data.train", data.train) if tasks is None and data.train else tasks
            val_tasks = load_tasks("data.val", data.val) if val_tasks is None and data.val else val_tasks
        self._check_tasks(hosting, tasks, val_tasks)
        with _reachable(hosting) as store_url:
            config = hosting.applied_to(self.config, store_url)
            if needs_runners := own_tasks and self.needs_rollouts(tasks, val_tasks):
                _check_runners(hosting, self.config, config)
            run = RunFolder(lasting_folder(config.run.dir), self.shares_folder)
            run.refuse_if_live()
            config = config.model_copy(update={"run": config.run.model_copy(update={"dir": str(run.path)})})
            proxy = hosting.proxy_settings(config)
            worker_spec = hosting.worker_spec and hosting.worker_spec.with_concurrency(config.rollout.concurrency)
            codec = read_model(config.model.name, config.sampler.max_context)
            demonstrate = self.demonstrator(codec, tasks) if own_tasks else None
            if demonstrate and config.train.max_staleness:
                raise InputError("train.max_staleness: nothing is sampled for given conversations. Leave the key out.")
            others = {name: each for name, each in hosting.resources.items() if name != "main_llm"}
            plan = Plan(config, run, worker_spec, proxy, hosting.store_host, others, codec.max_context)
            self._check_backend(plan)

            @contextmanager
            def batches_from(backend: Backend, console: RunConsole) -> Iterator[Batches]:
                if hosting.state:
                    given = val_tasks, hosting.state, hosting.finish
                    with closing(Episodes(config, run, backend, console, *given)) as episodes:
                        yield episodes
                    return
                if needs_runners and config.rollout.workers == 0:
                    url = config.store.url or run.url_of("store")
                    console.say(f"Rollouts wait for outside runners: agl runner AGENT --store {url}")
                kind = Explorations if config.algorithm.name == "empo2" else Batches
                yield kind(config, run, backend, console, tasks, val_tasks, demonstrate, hosting.finish)

            project = Project.of(config, worker_spec and worker_spec.agent, tasks, val_tasks)
            self._launch(plan, project, batches_from, hosting)
        return run

    def _check_tasks(self, hosting: Hosting, tasks: Any, val_tasks: Any) -> None:
        given = {} if hosting.state else {"data.train": tasks}
        given |= {} if val_tasks is None else {"data.val": val_tasks}
        for key, each in given.items():
            check_tasks(key, each)
        if not hosting.state and not self.needs_rollouts(tasks, None):
            del given["data.train"]
        if hosting.worker_spec:
            check_for_agent(resolve_in_driver(hosting.worker_spec.agent), given)

    def _launch(self, plan: Plan, project: Project, batches_from: _BatchesFrom, hosting: Hosting) -> None:
        config, run, validates = plan.config, plan.run, project.val_tasks is not None

        async def training() -> None:
            with batches_from(backend, console) as batches:
                hosting.began.set()
                await train(config, self.assign_credit, batches, backend, run, console)
                if isinstance(batches, Episodes):
                    await batches.report_evaluations()  # those that ended during the last step

        def stop_at_once() -> bool:
            if hosting.finish.is_set() and not hosting.began.is_set():
                raise KeyboardInterrupt  # there is nothing to save yet
            return hosting.stop.is_set()

        with RunConsole(config.train.steps, hosting.output) as console:
            if finished := nothing_to_do(run, config, project):
                console.say(finished)
                console.say_where_the_model_is(run)
                return
            with launch(run, config, project) as notes:
                self._introduce(plan, console, notes)
                if not run.is_finished(config.train.steps, validates):
                    with (
                        self._backend(plan, console) as backend,
                        _dashboard(run, console),
                        logging_to_services(run, config, console),
                        _sigterm_sets(hosting.finish),
                    ):
                        run_coroutine(backend.supervise(training), stop_at_once)
                if hosting.finish.is_set() and not run.is_finished(config.train.steps, validates):
                    if saved := run.checkpoints.newest_step():
                        console.say(f"Stopped, with a checkpoint of step {saved}.")
                    raise KeyboardInterrupt
            console.finish(read_json(run.summary), run)

    def needs_rollouts(self, tasks: Dataset[Any], val_tasks: Dataset[Any] | None) -> bool:
        return True

    def demonstrator(self, codec: "ChatCodec", tasks: Dataset[Any]) -> Demonstrate | None:
        """What gives the calls of a training task, if no agent does."""
        return None

    def _check_backend(self, plan: Plan) -> None:
        from agl_ray.training.backends.ray.backend import check_before_ray

        check_before_ray(plan)

    def _backend(self, plan: Plan, console: RunConsole) -> AbstractContextManager[Backend]:
        from agl_ray.training.backends.ray.backend import ray_backend

        return ray_backend(plan, console)

    def _introduce(self, plan: Plan, console: RunConsole, notes: list[str]) -> None:
        console.say("\n".join([f"Run folder: {plan.run.path}", *self.notes, *notes]))
        if not (algorithm := plan.config.algorithm).uses_step_rewards and algorithm.name != "sft":
            console.say(
                f"{algorithm.name.upper()} ignores step rewards, except in a rollout's total. PPO and GiGPO use them."
            )
        if (
            plan.worker_spec
            and (agent := resolve_in_driver(plan.worker_spec.agent))
            and (shared := copy_agent(agent)[1])
        ):
            console.warn_once("shared", f"Rollouts share what of the agent cannot be copied: {shared}.")
        if plan.config.rollout.runtime_env and not plan.config.rollout.workers:
            console.warn_once("runtime_env", "rollout.runtime_env has no effect, since this run has no workers.")
        if resumed_at := plan.run.checkpoints.newest_step():
            console.say(f"It has a checkpoint of step {resumed_at} of {plan.config.train.steps}.")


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


@contextmanager
def _reachable(hosting: Hosting) -> Iterator[str | None]:
    """The URL of the store that the program gave, which is served for the run if it is in this process."""
    store = hosting.store
    if store is None or isinstance(store, LightningStoreClient):
        yield store.server_address if store else None
        return
    if not isinstance(store, LightningStoreServer):
        store = LightningStoreServer(store, hosting.store_host, hosting.store_port or 0)
    with serving(store):
        yield store.endpoint


def _check_config(config: Config, own_tasks: bool) -> None:
    if config.algorithm.name == "empo2" and not own_tasks:
        raise InputError("algorithm.name: EMPO2 tells each task its mode, so it cannot train on a swarm's episodes.")
    if config.train.max_staleness and not own_tasks:
        raise InputError("train.max_staleness: a swarm's clients decide when to sample. Leave the key out.")
    check_plugins(config)
    check_loggers(config)


def _check_runners(hosting: Hosting, written: Config, config: Config) -> None:
    if hosting.worker_spec is None and written.rollout.workers and not (config.store.url or config.store.port):
        raise InputError(
            "agent: missing. Name the agent as module:attribute, such as my_agent:solve. "
            "For outside runners, set store.url or store.port instead."
        )


def read_model(name: str, max_context: int | None) -> "ChatCodec":
    """Fetches all of the model but its weights."""
    from agl_ray.model.files import model_folder

    folder = model_folder(name, weights=False)
    with collector_paused():
        from agl_ray.model.chat import ChatCodec

        return ChatCodec(folder, max_context)
