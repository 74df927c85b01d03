"""Swarm clients against the real server, proxy, store and learner, in one process."""

import asyncio
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from agl_ray.cli.export import export_run
from agl_ray.llm_proxy import routes
from agl_ray.swarm import AgentJetJob, PeriodicDrainThreadPoolExecutor, SwarmClient, SwarmStopped, Task, WorkflowOutput
from agl_ray.types import ToolUnavailableError
from agl_ray.types.calls import Reply
from tests.support.agents import share_of_letters
from tests.support.episodes import HELLO
from tests.support.models import END
from tests.support.runs import free_port, read_lines, wait_until
from tests.support.swarm import local_swarm

pytestmark = pytest.mark.slow


@pytest.fixture
def swarm(tiny, tmp_path):
    return functools.partial(local_swarm, tmp_path / "run", tiny())


@pytest.fixture
def steps(tmp_path):
    """Waits for a step, and returns all by number."""

    def read():
        return {step["step"]: step for step in read_lines(tmp_path / "run/metrics.jsonl")}

    return lambda number: wait_until(lambda: number in read() and read(), 60)


@pytest.fixture
def exported(tmp_path):
    def exported():
        export_run(tmp_path / "run", None, tmp_path / "rollouts.jsonl")
        return {line["rollout_id"]: line for line in read_lines(tmp_path / "rollouts.jsonl")}

    return exported


@functools.cache
def _openai():
    return openai.OpenAI(api_key="none", max_retries=0)


def ask(access, **options):
    client = _openai().with_options(base_url=access.base_url, api_key=access.api_key)
    return client.chat.completions.create(model="ignored", messages=HELLO, **options)


def play(client, task_id, reward=None, **options):
    name, access = client.begin_episode(**options)
    said = ask(access).choices[0].message.content
    output = WorkflowOutput(reward=share_of_letters(said) if reward is None else reward, log_metrics={"turns": 1})
    client.end_episode(Task(task_id=task_id), name, output)
    return name


async def instantly(*_):
    return Reply([70, END], [-1.0, -1.0], "stop"), 0


def test_groups_form_across_clients_and_the_last_step_ends_the_run(swarm, steps, exported):
    with swarm("train.steps=1") as url:
        one, other = SwarmClient(url), SwarmClient(url)
        assert one.get_engine_status()[0] == "ENGINE.OFFLINE"
        one.auto_sync_train_config_and_start_engine(AgentJetJob(batch_size=2, num_repeat=2, lr=1e-2))
        other.auto_sync_train_config_and_start_engine(AgentJetJob(batch_size=99))
        state, details = other.get_engine_status()
        assert (state, details["batch_size"]) == ("ENGINE.ROLLING", 2)
        names = [play(client, task, reward) for task in "ab" for client, reward in ((one, 0), (other, 1))]
        with pytest.raises(SwarmStopped, match="all its steps"):
            one.begin_episode()
    step, lines = steps(1)[1], exported()
    assert (step["train/updated"], step["train/reward"], step["agent/train/turns"]) == (1, 0.5, 1)
    assert step["policy/logprob_gap"] < 1e-4
    groups = [lines[name]["group_id"] for name in names]
    assert groups[0] == groups[1] != groups[2] == groups[3]
    assert [(lines[name]["task"]["task_id"], lines[name]["step"]) for name in names] == [(task, 1) for task in "aabb"]


def test_an_episode_in_flight_and_a_short_group_go_into_the_next_step(swarm, steps, exported, tmp_path):
    with swarm("train.lr=1e-2") as url:
        client = SwarmClient(url)
        slow, access = client.begin_episode()
        ask(access)
        early = play(client, "slow", 0)
        for task, reward in zip("aabb", (0, 1, 0, 1), strict=True):
            play(client, task, reward)
        steps(1)
        ask(access)
        client.end_episode(Task(task_id="slow"), slow, WorkflowOutput(reward=1))
        play(client, "c", 0), play(client, "c", 1)
        step = steps(2)[2]
        client.stop_engine()
        assert client.get_engine_status()[0] == "ENGINE.OFFLINE"
    lines = exported()
    assert [call["version"] for call in lines[slow]["calls"]] == [0, 1]
    assert (lines[slow]["step"], lines[slow]["group_id"]) == (2, lines[early]["group_id"])
    assert step["episodes/stale"] == 2
    assert step["policy/logprob_gap"] < 1e-4  # of the fresh calls only
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()


@pytest.mark.parametrize(
    ("tasks", "settings"),
    [("aaaa", []), ("aa", ["swarm.quiet_s=0.3"]), ("abcdefgh", []), ("abcd", ["swarm.batch_until=episodes"])],
    ids=["one task", "then silence", "no task twice", "by episodes"],
)
def test_no_mix_of_tasks_hangs_a_run(swarm, steps, tasks, settings):
    with swarm(*settings) as url:
        client = SwarmClient(url)
        for task in tasks:
            play(client, task)
        assert steps(1)[1]["rollouts/succeeded"] == len(tasks)


def test_non_dummy_tasks_waits_for_groups_whose_rewards_differ(swarm, steps):
    with swarm("train.batch_size=1") as url:
        client = SwarmClient(url)
        method = "rollout_until_finish_enough_non_dummy_tasks"
        client.auto_sync_train_config_and_start_engine(AgentJetJob(swarm_mode_sample_collection_method=method))
        for task, reward in zip("aabb", (1, 1, 0, 1), strict=True):
            play(client, task, reward)
        step = steps(1)[1]
    assert (step["rollouts/succeeded"], step["groups/constant_reward"]) == (4, 1)


def test_episodes_that_cannot_be_trained_on_are_counted(swarm, steps, exported, caplog):
    with swarm() as url:
        client = SwarmClient(url)
        with client.episode(Task(task_id="a")) as silent:
            silent.reward = 5
        with pytest.raises(KeyError), client.episode("b") as crashed:
            raise KeyError(crashed.api_key)
        with pytest.raises(ValueError, match="no reward"), client.episode("b"):
            pass
        idle, access = client.begin_episode(discard_episode_timeout=0.2)
        wait_until(lambda: not client.can_continue_episode(idle))
        with pytest.raises(openai.AuthenticationError, match="expired"):
            ask(access)
        with pytest.raises(anthropic.AuthenticationError) as raised:
            anthropic.Anthropic(base_url=access.base_url, api_key=access.api_key).messages.create(
                model="x", messages=HELLO, max_tokens=5
            )
        assert raised.value.body["error"]["type"] == "authentication_error"
        with pytest.raises(RuntimeError, match="has expired"):
            client.end_episode(Task(), idle, WorkflowOutput(reward=1))
        client.abort_episode("never was")
        for task in "aabb":
            play(client, task)
        step = steps(1)[1]
    assert (step["episodes/abandoned"], step["rollouts/without_calls"], step["calls/total"]) == (2, 1, 4)
    lines = exported()
    assert [lines[name]["step"] for name in (silent.episode_uuid, crashed.episode_uuid, idle)] == [None] * 3
    assert lines[crashed.episode_uuid]["error"] == "The agent raised KeyError('<key>')"
    assert "made no call" in caplog.text


def test_an_episode_expires_only_by_idleness(swarm):
    async def slowly(*_):
        await asyncio.sleep(2.5)
        return await instantly()

    with swarm(generate=slowly) as url, SwarmClient(url).episode("a", discard_episode_timeout=1) as episode:
        ask(episode)
        episode.reward = 1


def test_an_episode_is_its_clients_and_its_key_ends_with_it(swarm, tmp_path, capfd):
    with swarm() as url:
        client = SwarmClient(url)
        (name, access), (_, other) = client.begin_episode(), client.begin_episode()
        with pytest.raises(RuntimeError, match="another client"):
            SwarmClient(url).end_episode("a", name, WorkflowOutput(reward=1))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(access, stream=True))
        client.end_episode("a", name, WorkflowOutput(reward=1))
        with pytest.raises(RuntimeError, match="already ended"):
            client.end_episode("a", name, WorkflowOutput(reward=2))
        with pytest.raises(openai.AuthenticationError):
            ask(access)
        ask(other)
        with httpx.Client(headers={"Authorization": f"Bearer {other.api_key}"}) as http:
            escape = http.get(f"{url}/v1/%2E%2E/v1/models")
        assert (escape.status_code, escape.json()["error"]["message"]) == (404, "There is no such route.")
        written = b"".join(file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    assert name.encode() in written
    assert access.api_key not in written.decode("latin-1") + repr(access) + "".join(capfd.readouterr())


def test_evaluation_keeps_its_temperature_and_is_never_trained_on(swarm, steps, exported):
    with swarm() as url:
        client, names = SwarmClient(url), []
        for reward in (0, 1):
            with client.episode("a", episode_type="eval") as episode:
                ask(episode, temperature=0)
                episode.reward = reward
            names.append(episode.episode_uuid)
        client.abort_episode(client.begin_episode(episode_type="eval")[0])
        with client.episode(Task(task_id="a")) as trained:
            ask(trained, temperature=0)
            trained.reward = 0
        for task in "abb":
            play(client, task)
        done = steps(1)
    assert (done[0]["val/reward"], done[1]["rollouts/succeeded"], done[1]["notices/temperature"]) == (0.5, 4, 1)
    assert (done[0]["val/abandoned"], done[0]["val/missing"]) == (1, 1)
    lines = [exported()[name] for name in (*names, trained.episode_uuid)]
    assert [(line["step"], line["calls"][0]["temperature"]) for line in lines] == [(None, 0), (None, 0), (1, 1)]


def test_a_claim_waits_for_a_slot_and_requests_may_be_sent_twice(swarm):
    with swarm("swarm.max_episodes=1") as url, ThreadPoolExecutor() as threads:
        client = SwarmClient(url)
        client.start_engine()
        first, again = (httpx.post(f"{url}/claim_episode", json={"request_id": "one"}).json() for _ in range(2))
        assert (first["episode_uuid"], again["base_url"]) == (again["episode_uuid"], f"{url}/v1")
        waiting = threads.submit(client.begin_episode)
        time.sleep(0.5)
        assert not waiting.done()
        report = {"episode_uuid": first["episode_uuid"], "task": 7, "workflow_output": {"reward": 1}, "request_id": "x"}
        assert [httpx.post(f"{url}/end_episode", json=report).status_code for _ in range(2)] == [200, 200]
        assert client.can_continue_episode(waiting.result()[0])


def test_a_stream_that_the_agent_left_is_not_recorded_behind_the_relay(swarm, monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_S", 0.02)
    sampling = []

    async def for_ever(*_):
        sampling.append(asyncio.current_task())
        await asyncio.sleep(600)

    with swarm(generate=for_ever) as url:
        ask(SwarmClient(url).begin_episode()[1], stream=True).close()
        assert wait_until(lambda: sampling and sampling[0].cancelled(), 20)


@pytest.mark.parametrize("claims_first", [False, True])
def test_episodes_and_the_job_in_force_outlive_the_server(swarm, steps, claims_first):
    port = free_port()
    with swarm(port=port) as url:
        client = SwarmClient(url)
        SwarmClient(url).auto_sync_train_config_and_start_engine(AgentJetJob(batch_size=3))
        client.auto_sync_train_config_and_start_engine(AgentJetJob(batch_size=99))
        for task in "aabcc":
            play(client, task)
        name, access = client.begin_episode()
        ask(access)
    with swarm(port=port):
        if claims_first:
            client.begin_episode()
        client.end_episode(Task(task_id="b"), name, WorkflowOutput(reward=1))
        assert steps(1)[1]["rollouts/succeeded"] == 6


BAD_REQUESTS = [
    ("start_engine", {"job": {"agent": "os:system"}}, "job.agent"),
    ("start_engine", {"job": {"trust_remote_code": True}}, "job.trust_remote_code"),
    ("start_engine", {"job": {"experiment_dir": "elsewhere"}}, "job.experiment_dir"),
    ("start_engine", {"job": {"model": "${oc.env:HOME}"}}, "job.model"),
    ("sync_train_config", {"job": {"num_repeat": 1}}, "group_size"),
    ("claim_episode", {"episode_type": "test"}, "episode_type"),
    ("claim_episode", {"discard_episode_timeout": -1}, "discard_episode_timeout"),
    ("end_episode", {"episode_uuid": "x", "task": 1, "workflow_output": {"reward": [1, 2]}}, "reward"),
    ("end_episode", [], "body"),
]


def test_bad_requests_are_refused_and_a_job_that_fails_leaves_the_server_waiting(swarm):
    with swarm() as url:
        for route, body, named in BAD_REQUESTS:
            response = httpx.post(f"{url}/{route}", json=body)
            assert (response.status_code, named in response.json()["detail"]) == (400, True), body
        assert httpx.post(f"{url}/claim_episode", content=b"{nope").status_code == 400
        client = SwarmClient(url)
        with pytest.raises(RuntimeError, match="n_gpu: the job asks for 8, and the server has 0"):
            client.auto_sync_train_config_and_start_engine(AgentJetJob(n_gpu=8))
        client.auto_sync_train_config_and_start_engine(AgentJetJob(max_prompt_length=3000, max_response_length=15000))
        play(client, "a")


def test_with_a_token_only_episode_keys_reach_the_model_and_only_the_token_the_rest(swarm, monkeypatch):
    monkeypatch.setenv("AGL_TOKEN", "s3cret")
    with swarm() as url:
        _, access = SwarmClient(url).begin_episode()
        ask(access)
        assert (
            httpx.post(f"{url}/stop_engine", headers={"Authorization": f"Bearer {access.api_key}"}).status_code == 401
        )
        assert httpx.post(f"{url}/v1/chat/completions", json={"messages": HELLO}).status_code == 401
        monkeypatch.setenv("AGL_TOKEN", "wrong")
        with pytest.raises(RuntimeError, match="AGL_TOKEN"):
            SwarmClient(url).get_engine_status()


def test_web_pages_cannot_drive_the_server(swarm):
    with swarm() as url:
        for headers in ({"Origin": "https://page.example"}, {"Origin": "null"}, {"Host": "page.example"}):
            for route in ("claim_episode", "get_engine_status", "v1/chat/completions"):
                assert httpx.post(f"{url}/{route}", headers=headers).status_code == 403
        assert SwarmClient(url).get_engine_status()[0] == "ENGINE.OFFLINE"


def raising(client, task, error=None, **options):
    with pytest.raises(type(error := error or ValueError("no JSON"))), client.episode(task, **options) as episode:
        ask(episode)
        raise error


def test_an_episode_that_raises_is_trained_on_and_counts_in_an_evaluation(swarm, steps, exported):
    with swarm("train.batch_size=1") as url:
        client = SwarmClient(url)
        play(client, "solved", 1.0, episode_type="eval")
        for _ in range(3):
            raising(client, "hard", episode_type="eval")
        raising(client, "hard", ToolUnavailableError(), episode_type="eval")
        raising(client, Task(task_id="a"))
        play(client, "a", 1.0)
        start, step = steps(1).values()
    assert (start["val/reward"], start["val/failed"], start["val/missing"]) == (0.5, 4, 1)  # a mean over tasks
    assert (step["train/reward"], step["train/updated"]) == (0.5, 1)
    assert sorted(each["ending"] for each in exported().values() if each["step"]) == ["failed", "finished"]


def test_the_executor_does_not_run_a_failed_episode_again(swarm):
    errors = [ValueError("no JSON"), ToolUnavailableError()]

    def job():
        with client.episode("task") as episode:
            ask(episode)
            raise errors.pop()

    with swarm() as url, PeriodicDrainThreadPoolExecutor(1) as executor:
        client = SwarmClient(url)
        assert isinstance(executor.submit(job).exception(60), ValueError)
