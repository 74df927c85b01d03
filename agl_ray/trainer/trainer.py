"""The Trainer: it builds the components that a program names, and runs them."""

import functools
import importlib
import inspect
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from agl_ray.adapter import Adapter, LlmProxyTraceToTriplet, TracerTraceToTriplet
from agl_ray.algorithm.base import Algorithm, FastAlgorithm
from agl_ray.algorithm.baseline import Baseline
from agl_ray.algorithm.weight_training import WeightTraining, overrides_of
from agl_ray.execution import (
    ClientServerExecutionStrategy,
    ExecutionStrategy,
    SharedMemoryExecutionStrategy,
    no_algorithm,
)
from agl_ray.litagent.source import AgentName, resolve_in_driver, stop_importing_script
from agl_ray.llm_proxy import LLMProxy
from agl_ray.runner import LitAgentRunner, Runner
from agl_ray.runner.pool import WorkerSpec, no_runner
from agl_ray.store import InMemoryLightningStore, LightningStore, LightningStoreClient, SqliteLightningStore
from agl_ray.tracer import AgentOpsTracer, Tracer
from agl_ray.trainer.background import BackgroundRun
from agl_ray.training.backends.ray.client import is_client
from agl_ray.training.spec import RunSpec
from agl_ray.types import Dataset, ExecutionEvent, Hook, InputError, NamedResources
from agl_ray.utils.concurrency import untraced

_STRATEGIES: dict[str, type[ExecutionStrategy]] = {
    "cs": ClientServerExecutionStrategy,
    "shm": SharedMemoryExecutionStrategy,
}
_DEFAULTS: dict[type, type] = {
    Tracer: AgentOpsTracer,
    Adapter: TracerTraceToTriplet,
    LightningStore: InMemoryLightningStore,
    Runner: LitAgentRunner,
    LLMProxy: LLMProxy,
    ExecutionStrategy: ClientServerExecutionStrategy,
}
T = TypeVar("T")


class Trainer:
    """Runs an algorithm in this process, and an agent in runners. docs/api.md explains each argument."""

    def __init__(
        self,
        *,
        algorithm: Any = None,
        n_runners: int | None = None,
        max_rollouts: int | None = None,
        initial_resources: NamedResources | None = None,
        tracer: Any = None,
        adapter: Any = None,
        store: Any = None,
        runner: Any = None,
        strategy: Any = None,
        port: int | None = None,
        llm_proxy: Any = None,
        hooks: Hook | Sequence[Hook] | None = None,
        daemon: bool = True,
        n_workers: int | None = None,
        max_tasks: int | None = None,
        triplet_exporter: Any = None,
        dev: bool = False,
    ) -> None:
        n_runners = n_workers if n_runners is None else n_runners
        if n_runners is not None and (not isinstance(n_runners, int) or n_runners < 0):
            raise InputError(f"n_runners: {n_runners!r} is not a count of processes.")
        if isinstance(store, str) and "://" in store:
            raise InputError(f"store: for a URL, pass agl.LightningStoreClient({store!r}).")
        if max_rollouts is not None and max_tasks not in (None, max_rollouts):
            raise InputError("max_tasks: it is another name for max_rollouts, which differs. Give only one of them.")
        if adapter is not None and triplet_exporter not in (None, adapter):
            raise InputError("triplet_exporter: it is another name for adapter, which differs. Give only one of them.")
        self.max_rollouts = self.max_tasks = max_tasks if max_rollouts is None else max_rollouts
        self.initial_resources, self.port, self.daemon = initial_resources, port, daemon
        self.hooks = (hooks,) if isinstance(hooks, Hook) else tuple(hooks or ())
        self.algorithm = None if algorithm is None else _build("algorithm", algorithm, Algorithm)
        if dev and not isinstance(self.algorithm, FastAlgorithm | None):
            raise InputError(
                f"dev: a dry run takes only a FastAlgorithm, and {type(self.algorithm).__name__} would really train. "
                "Leave out the algorithm to try the agent, or dev to train."
            )
        self.tracer = _build("tracer", tracer, Tracer)
        self.adapter = self.triplet_exporter = _build("adapter", adapter or triplet_exporter, Adapter)
        self.store = _build("store", store, LightningStore)
        self.runner = _build("runner", runner, Runner, tracer=self.tracer, max_rollouts=self.max_rollouts)
        self.llm_proxy = None if llm_proxy is None else _build("llm_proxy", llm_proxy, LLMProxy, store=self.store)
        self.strategy = _build("strategy", strategy, ExecutionStrategy, n_runners=n_runners)
        if port is not None and isinstance(self.strategy, ClientServerExecutionStrategy):
            self.strategy.chosen_port = port
        self.n_runners = self.n_workers = self.strategy.n_runners
        self._store_given = store is not None
        self._runners_given = n_runners is not None or self.n_runners != 1
        self._dry_run = dev
        self._check_components(n_runners, tracer is not None)

    def fit(
        self, agent: Any, train_dataset: Dataset[Any] | None = None, *, val_dataset: Dataset[Any] | None = None
    ) -> None:
        """Blocks until the algorithm ends; without one, until interrupted. With outside runners, `agent` is None."""
        if self._dry_run:
            self.dev(agent, train_dataset, val_dataset=val_dataset)
            return
        if self.algorithm is None and self.strategy.role != "runner":
            given = {
                "train_dataset": train_dataset,
                "val_dataset": val_dataset,
                "initial_resources": self.initial_resources,
            }
            if unused := [name for name, value in given.items() if value is not None]:
                raise InputError(
                    f"{unused[0]}: only an algorithm would use it, and this Trainer has none. Give it one, call dev "
                    "for a dry run, or leave the argument out to serve a store's rollouts."
                )
        self._run(self.algorithm, agent, train_dataset, val_dataset)

    def start(
        self, agent: Any, train_dataset: Dataset[Any] | None = None, *, val_dataset: Dataset[Any] | None = None
    ) -> BackgroundRun:
        """Like `fit`, but it returns once every component is up, and the run goes on."""
        if not isinstance(algorithm := self.algorithm, WeightTraining):
            raise InputError("start: only an algorithm that trains weights runs in the background. Use fit.")
        worker = self._worker_spec(agent, train_dataset, val_dataset)
        return BackgroundRun(algorithm, self._run_spec(algorithm, worker, train_dataset, val_dataset))

    def dev(
        self, agent: Any, train_dataset: Dataset[Any] | None = None, *, val_dataset: Dataset[Any] | None = None
    ) -> None:
        """A dry run, by default of `Baseline`."""
        algorithm = self.algorithm or Baseline()
        if not isinstance(algorithm, FastAlgorithm):
            raise TypeError(f"dev runs only a FastAlgorithm, which {type(algorithm).__name__} is not. Use fit.")
        self._run(algorithm, agent, train_dataset, val_dataset)

    def _check_components(self, n_runners: int | None, tracer_given: bool) -> None:
        """Refuses values of the Trainer that differ from those which its strategy or runner was built with."""
        if n_runners not in (None, self.n_runners):
            raise InputError(f"n_runners: it is {n_runners}, but the strategy has {self.n_runners}. Set it only there.")
        if not isinstance(self.runner, LitAgentRunner):
            return
        if tracer_given and self.runner.tracer is not self.tracer:
            raise InputError("tracer: the runner has another, which it would use. Give the tracer only to the runner.")
        if self.max_rollouts not in (None, self.runner.max_rollouts):
            raise InputError(
                f"max_rollouts: it is {self.max_rollouts}, but the runner has {self.runner.max_rollouts}. "
                "Set it only there."
            )

    def _worker_spec(self, agent: Any, train: Any, val: Any) -> WorkerSpec | None:
        stop_importing_script()
        if isinstance(train, str) or isinstance(val, str):
            raise InputError("A data set is a list of tasks, not a string. Read the file, and pass its rows.")
        if agent is None:
            return None
        if (resolved := resolve_in_driver(agent)) is not None:
            resolved.set_trainer(self)
        return WorkerSpec(agent if isinstance(agent, AgentName) else resolved, self.runner, self.hooks)

    def _run(self, algorithm: Algorithm | None, agent: Any, train: Any, val: Any) -> None:
        worker = self._worker_spec(agent, train, val)
        if algorithm is None or self.strategy.role == "runner":
            self.strategy.execute(no_algorithm, worker or no_runner, self.store)
        elif isinstance(algorithm, WeightTraining):
            self._train_weights(algorithm, self._run_spec(algorithm, worker, train, val))
        else:
            begin = functools.partial(self._begin, algorithm, train, val)

            async def bundle(store: LightningStore, event: ExecutionEvent) -> None:
                await begin(store, event)

            # Only our own strategies are prepared for a call that blocks before it returns its coroutine.
            is_ours = type(self.strategy).execute in [each.execute for each in _STRATEGIES.values()]
            self.strategy.execute(begin if is_ours else bundle, worker or no_runner, self.store)

    def _begin(
        self, algorithm: Algorithm, train: Any, val: Any, store: LightningStore, event: ExecutionEvent
    ) -> Coroutine[Any, Any, None]:
        """A sync algorithm runs at once, outside any event loop of ours, so that it may call `asyncio.run`."""
        self._bind(algorithm, store)
        with untraced():
            work = algorithm.run(train_dataset=train, val_dataset=val)

        async def finish() -> None:
            if inspect.isawaitable(work):
                with untraced():
                    await work

        return finish()

    def _bind(self, algorithm: Algorithm, store: LightningStore) -> None:
        algorithm.set_trainer(self)
        algorithm.set_store(store)
        algorithm.set_adapter(self.adapter)
        if self.initial_resources is not None:
            algorithm.set_initial_resources(self.initial_resources)
        if self.llm_proxy is not None:
            self.llm_proxy.set_store(store)
            trains = not isinstance(algorithm, FastAlgorithm)
            self.llm_proxy.wants_token_ids = trains and isinstance(self.adapter, LlmProxyTraceToTriplet)
            algorithm.set_llm_proxy(self.llm_proxy)

    def _train_weights(self, algorithm: WeightTraining, spec: RunSpec) -> None:
        if is_client():
            BackgroundRun(algorithm, spec)._wait_and_close()
            return
        run = algorithm.launch(spec)
        if not self._store_given:
            url = run.store_url()
            self.store = LightningStoreClient(url) if url else SqliteLightningStore(run.store)
            algorithm.set_store(self.store)

    def _run_spec(self, algorithm: WeightTraining, worker: WorkerSpec | None, train: Any, val: Any) -> RunSpec:
        """For an algorithm that trains weights, the launcher places the store, the proxy and the runners."""
        strategy = self.strategy
        if not isinstance(strategy, ClientServerExecutionStrategy) or self.max_rollouts is not None:
            raise InputError(f"{type(algorithm).__name__} needs the strategy 'cs', and runners without max_rollouts.")
        if "main_llm" in (self.initial_resources or {}):
            raise InputError(
                f"initial_resources: {type(algorithm).__name__} publishes the model that it trains as main_llm. "
                "Leave that entry out, or give it another name."
            )
        self._bind(algorithm, self.store)
        overrides = overrides_of(self.adapter, getattr(worker.agent, "trained_agents", None) if worker else None)
        if self._runners_given:
            overrides["rollout.workers"] = self.n_runners
        algorithm_only = strategy.role == "algorithm"
        if worker is None and algorithm.config.sources_with_agents:
            worker = WorkerSpec(None, self.runner, self.hooks)
        return RunSpec(
            algorithm.config,
            train,
            val,
            worker=None if algorithm_only else worker,
            overrides=overrides,
            store=self.store if self._store_given else None,
            store_host=strategy.server_host,
            store_port=strategy.server_port if algorithm_only else strategy.chosen_port,
            llm_proxy=self.llm_proxy,
            resources=self.initial_resources or {},
        )


def _build(name: str, spec: Any, kind: type[T], **offers: Any) -> T:
    """Builds a component from an instance, a class, a factory, a dotted path, or `{"type": path, **arguments}`.

    A class gets those of `offers` that it has arguments for.
    """
    if isinstance(spec, kind):
        return spec
    aliases = _STRATEGIES if kind is ExecutionStrategy else {}
    arguments: dict[str, Any] = {}
    if isinstance(spec, Mapping):
        arguments = dict(spec)
        spec = arguments.pop("type", None) or (arguments.pop("name", None) if aliases else None)
    if isinstance(spec, str):
        spec = aliases.get(spec) or _import(name, spec)
    maker = _DEFAULTS.get(kind) if spec is None else spec
    if isinstance(maker, type) and issubclass(maker, kind):
        accepted = inspect.signature(maker).parameters
        arguments = {key: value for key, value in offers.items() if key in accepted and value is not None} | arguments
    elif isinstance(maker, type) or not callable(maker):
        raise TypeError(
            f'{name}: {spec!r:.80} is no {kind.__name__}. Give an instance, a class, or a dict with a "type".'
        )
    if not isinstance(made := maker(**arguments), kind):
        raise TypeError(f"{name}: its factory gave {made!r:.80}, which is no {kind.__name__}.")
    return made


def _import(name: str, path: str) -> Any:
    module, _, attribute = path.rpartition(".")
    if module.partition(".")[0] == "agentlightning":  # a config file that still has the old package name
        module = module.replace("agentlightning", "agl_ray", 1)
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        if module.startswith("agl_ray") and hasattr(package := importlib.import_module("agl_ray"), attribute):
            return getattr(package, attribute)
        raise InputError(f"{name}: {path!r} cannot be imported ({error}). Give it as package.module.Class.") from None
