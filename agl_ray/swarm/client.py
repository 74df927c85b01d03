"""The client of `agl serve`, for programs that run their own episodes, and a thread pool to run them in."""

import json
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import uuid4

import httpx
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from agl_ray.runner.jobs import fault_of
from agl_ray.runner.network import bypass_web_proxies
from agl_ray.swarm.job import AgentJetJob
from agl_ray.swarm.records import DEFAULT_PORT, LONGEST_WAIT_S, OpenaiBaseUrlAndApiKey, SwarmStopped, WorkflowOutput
from agl_ray.types import InputError
from agl_ray.types.errors import RewardError
from agl_ray.utils import access

logger = logging.getLogger(__name__)
OFFLINE, BOOTING = "ENGINE.OFFLINE", "ENGINE.BOOTING"
EpisodeType = Literal["train", "eval"]
_CONNECT_WAIT_S = 5.0  # how long to wait for a server that has never answered
_RESTART_WAIT_S = 600.0  # and for one that has, since it may be restarting
_POLL_S = 0.5
_KEY = re.compile(r"agl-[\w-]{32}")
COUNTED = "The swarm has counted this episode as a failure."  # a note that is added to the agent's error
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 15.0  # the pause before a retry doubles from one to the other


@dataclass
class Episode:
    """An open episode: the endpoint for its model calls, and its result. Set `reward` before the block ends."""

    base_url: str
    api_key: str = field(repr=False)
    episode_uuid: str
    reward: float | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    log_metrics: dict[str, float] = field(default_factory=dict)


class SwarmClient:
    """A blocking client that threads may share. It sends `AGL_TOKEN`, for a server that asks for a token."""

    def __init__(self, server_url: str = f"http://127.0.0.1:{DEFAULT_PORT}", verbose: bool = True) -> None:
        """Without `verbose`, the server's notices are not logged."""
        self.server_url, self.client_uuid = _check_url(server_url), uuid4().hex
        bypass_web_proxies()
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=16)
        timeout = httpx.Timeout(LONGEST_WAIT_S + 40, connect=5)
        self._http = httpx.Client(headers=access.bearer(access.token()), limits=limits, timeout=timeout)
        self._verbose, self._reached = verbose, False
        self._job: dict[str, Any] | None = None  # the running job, as the server last reported it
        self._warned: set[str] = set()

    def auto_sync_train_config_and_start_engine(self, agent_jet_job: AgentJetJob, force_restart: bool = False) -> None:
        """Starts the job and waits until it takes episodes. If a run has started already, joins that instead."""
        self._request("start_engine", job=agent_jet_job.values(), force_restart=force_restart, request_id=uuid4().hex)
        self._wait_until_started()

    def sync_train_config(self, agent_jet_job: AgentJetJob) -> None:
        self._request("sync_train_config", job=agent_jet_job.values())

    def start_engine(self) -> None:
        self._request("start_engine")
        self._wait_until_started()

    def stop_engine(self) -> None:
        """Ends the run for all clients, and waits until its last step is saved."""
        self._request("stop_engine")
        while self.get_engine_status()[0] != OFFLINE:
            time.sleep(_POLL_S)

    def get_engine_status(self) -> tuple[str, dict[str, Any]]:
        status = self._request("get_engine_status")
        return status["engine_status"], status

    def get_rollout_stat(self) -> dict[str, Any]:
        return self._request("get_rollout_stat")

    def print_rollout_stat(self) -> None:
        print("  ".join(f"{name} {value}" for name, value in self.get_rollout_stat().items()), flush=True)

    def begin_episode(
        self, discard_episode_timeout: float = 600, episode_type: EpisodeType = "train", throttle_policy: Any = None
    ) -> tuple[str, OpenaiBaseUrlAndApiKey]:
        """Waits for a free slot. The episode expires after that many seconds without a call."""
        if throttle_policy is not None:
            self._warn_once("throttle_policy has no effect: the server's swarm.max_episodes limits the open episodes.")
        fields: dict[str, Any] = {"discard_episode_timeout": discard_episode_timeout, "episode_type": episode_type}
        fields |= {"client_uuid": self.client_uuid, "request_id": uuid4().hex, "job": self._job}
        claim = self._request("claim_episode", **fields)
        name, url = claim["episode_uuid"], f"{self.server_url}/v1"
        return name, OpenaiBaseUrlAndApiKey(base_url=url, api_key=claim["api_key"], episode_uuid=name)

    def end_episode(self, task: Any, episode_uuid: str, workflow_output: WorkflowOutput) -> None:
        """`task` is a `Task` or any JSON value. Raises RuntimeError if the episode has expired or is another's."""
        if not isinstance(workflow_output, WorkflowOutput):
            raise TypeError(f"end_episode takes a WorkflowOutput(reward=...), not {type(workflow_output).__name__}.")
        output = to_jsonable_python(workflow_output, inf_nan_mode="null", fallback=_jsonable)
        fields = {"task": to_jsonable_python(task, fallback=_jsonable), "workflow_output": output}
        self._request("end_episode", **self._ids(episode_uuid), **fields, request_id=uuid4().hex)

    def fail_episode(self, task: Any, episode_uuid: str, error: Exception) -> None:
        """Ends an episode whose agent raised. If the model has replied, it is trained on as a failure. Never raises."""
        fault = fault_of(error, f"{self.server_url}/v1")
        text = _KEY.sub("<key>", f"The agent raised {error!a}")[:2000]
        try:
            fields = {"task": to_jsonable_python(task, fallback=_jsonable), "error": text, "fault": fault}
            answer = self._request("fail_episode", **self._ids(episode_uuid), **fields, request_id=uuid4().hex)
        except (RuntimeError, ValueError):
            self.abort_episode(episode_uuid, text)
            return
        if answer["counted"]:
            error.add_note(COUNTED)

    def abort_episode(self, episode_uuid: str, reason: str = "The client aborted it.") -> None:
        """Discards an episode without blaming the model. Never raises: if the server is down, the episode expires."""
        with suppress(RuntimeError):
            self._request("abort_episode", retry=False, **self._ids(episode_uuid), reason=ascii(reason)[1:-1][:2000])

    def can_continue_episode(self, episode_uuid: str) -> bool:
        with suppress(RuntimeError):
            return self._request("can_continue_episode", **self._ids(episode_uuid))["can_continue"]
        return False

    @contextmanager
    def episode(
        self, task: Any, discard_episode_timeout: float = 600, episode_type: EpisodeType = "train"
    ) -> Iterator[Episode]:
        """Ends the episode with the block. If the block raises, the episode has failed, and the error is re-raised."""
        name, endpoint = self.begin_episode(discard_episode_timeout, episode_type)
        episode = Episode(endpoint.base_url, endpoint.api_key, name)
        try:
            yield episode
            output = _output_of(episode)
        except Exception as error:
            self.fail_episode(task, name, error)
            raise
        except BaseException as error:
            self.abort_episode(name, f"The client was stopped by {type(error).__name__}.")
            raise
        try:
            self.end_episode(task, name, output)
        except BaseException as error:
            self.abort_episode(name, f"Its end could not be reported: {error!r}")
            raise

    def _ids(self, episode_uuid: str) -> dict[str, Any]:
        return {"client_uuid": self.client_uuid, "episode_uuid": episode_uuid}

    def _wait_until_started(self) -> None:
        while (status := self.get_engine_status()[1])["engine_status"] == BOOTING:
            time.sleep(_POLL_S)
        if status["engine_status"] == OFFLINE:
            raise SwarmStopped(status["ending"] or "The server was restarted. Start the job again.")

    def _request(self, route: str, retry: bool = True, **fields: Any) -> dict[str, Any]:
        """Posts a request. With `retry`, it waits for a busy or restarting server: any request is safe to repeat."""
        body, last_heard = json.dumps(fields), time.monotonic()
        while True:
            try:
                response = self._http.post(f"{self.server_url}/{route}", content=body)
                if response.status_code in (502, 504):  # from a gateway in front of a server that is down
                    raise httpx.ConnectError(f"status {response.status_code}")
            except httpx.TransportError as error:
                if time.monotonic() - last_heard > (_RESTART_WAIT_S if self._reached and retry else _CONNECT_WAIT_S):
                    problem = f"The swarm server at {self.server_url} does not answer ({error})."
                    raise RuntimeError(f"{problem} Start it with `agl serve`.") from None
                if self._reached:
                    self._warn_once(f"Waiting for the swarm server at {self.server_url}.")
            else:
                answer, last_heard = self._read(response), time.monotonic()
                if response.status_code == 200:
                    return answer
                self._handle_refusal(answer, can_retry=retry and response.status_code in (429, 503))
            if not threading.main_thread().is_alive() and time.monotonic() - last_heard > _CONNECT_WAIT_S:
                raise SwarmStopped("The program is ending, and the server does not answer.")
            time.sleep(_POLL_S)

    def _handle_refusal(self, answer: dict[str, Any], can_retry: bool) -> None:
        if not can_retry:
            kind = SwarmStopped if answer.get("code") == "stopped" else RuntimeError
            raise kind(answer["detail"])
        if answer.get("code") == "offline" and self._job is not None:  # the server was restarted
            self._request("start_engine", job=self._job)
        elif answer.get("code") == "offline":
            self._warn_once(answer["detail"])

    def _read(self, response: httpx.Response) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(answer := response.json(), dict) and (response.status_code == 200 or "detail" in answer):
                self._reached, self._job = True, answer.get("job", self._job)
                for notice in answer.get("notices", ()):
                    self._warn_once(notice)
                return answer
        raise RuntimeError(
            f"{self.server_url} is not `agl serve`: it answered {response.status_code}, {response.text!r:.200}."
        )

    def _warn_once(self, notice: str) -> None:
        if self._verbose and notice not in self._warned:
            self._warned.add(notice)
            logger.warning("%s", notice)


def _output_of(episode: Episode) -> WorkflowOutput:
    if episode.reward is None:
        raise RewardError("The episode has no reward. Set its `reward` inside the `with` block.")
    try:
        return WorkflowOutput(reward=episode.reward, metadata=episode.metadata, log_metrics=episode.log_metrics)
    except ValidationError as error:
        raise RewardError(f"The episode's result cannot be used: {error}") from None


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _check_url(url: str) -> str:
    with suppress(httpx.InvalidURL, TypeError):
        if (parts := httpx.URL(url)).scheme in ("http", "https") and parts.host:
            return url.rstrip("/").removesuffix("/v1")
    raise InputError(f"{url!r} is not the URL of a swarm server. Give one such as http://127.0.0.1:{DEFAULT_PORT}.")


class PeriodicDrainThreadPoolExecutor:
    """A thread pool for episodes, which can wait for each batch of jobs before it starts the next.

    With `auto_retry`, a job that raises is run again until it works, the swarm stops, or the program ends. It is not
    run again if the server has counted its episode as the model's failure.
    """

    def __init__(
        self,
        workers: int = 100,
        max_parallel: int | None = None,
        auto_retry: bool = True,
        block_first_run: bool = False,
    ) -> None:
        self._workers, self._auto_retry, self._block_next = workers, auto_retry, block_first_run
        self._threads = ThreadPoolExecutor(max_parallel or workers, "episode")
        self._pending: list[Future[Any]] = []
        self._given_up = threading.Event()

    def __enter__(self) -> "PeriodicDrainThreadPoolExecutor":
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self.shutdown(wait=kind is None)

    def submit(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
        future = self._threads.submit(self._run, fn, args, kwargs)
        if self._block_next:
            self._block_next = False
            wait([future])
        return future

    def submit_with_periodic_drain(
        self, fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[Future[Any], list[Any]]:
        """After each `workers` jobs, first waits for them. Returns the new job, and what those returned."""
        results = []
        if len(self._pending) >= self._workers:
            drained, self._pending = self._pending, []
            for future in drained:
                if isinstance(error := future.exception(), SwarmStopped):
                    raise error
                if error is None:
                    results.append(future.result())
        self._pending.append(self.submit(fn, *args, **kwargs))
        return self._pending[-1], results

    def shutdown(self, wait: bool = True) -> None:
        """Without `wait`, jobs that have not begun are cancelled, and none is retried."""
        if not wait:
            self._given_up.set()
        self._threads.shutdown(wait, cancel_futures=not wait)

    def _run(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pause = _FIRST_PAUSE_S
        while True:
            try:
                return fn(*args, **kwargs)
            except SwarmStopped:
                raise
            except Exception as error:
                again = self._auto_retry and COUNTED not in getattr(error, "__notes__", ())
                logger.exception("A job failed, and will be run again." if again else "A job failed.")
                if not again or self._given_up.wait(pause) or not threading.main_thread().is_alive():
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE_S)
