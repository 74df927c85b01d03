"""Sources that name a reasoning-gym puzzle or an OpenEnv server, with the real packages."""

import inspect
import json
import re
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from transformers import AutoTokenizer

import agl_ray as agl
from agl_ray.config.sources import load_data
from agl_ray.contrib import OpenEnvAgent, ReasoningGymAgent
from agl_ray.contrib.reasoning_gym_agent import RUN_THE_ANSWER
from tests.integration.test_dev_and_eval import run
from tests.support.configs import load_config
from tests.support.runs import free_port, is_running, started, wait_until
from tests.support.upstream import upstream

pytestmark = pytest.mark.anyio
ROOT = Path(__file__).parents[2]


def test_validation_has_other_seeds_than_training():
    config = load_config(
        {"model": {"name": "a/b"}, "data": {"train": {"a": {"seeds": 50}}, "val": {"a": {"seeds": 5}}}}
    )
    train, val = ({task["seed"] for task in load_data(f"data.{key}", config.sources(key))} for key in ("train", "val"))
    assert (len(train), len(val), train & val) == (50, 5, set())


@pytest.mark.slow
@pytest.mark.parametrize(("form", "mean"), [("So <answer> {} </answer>", 1), (" {}\n", 1), ("<answer>no</answer>", 0)])
def test_a_config_alone_scores_a_model_on_a_puzzle(tmp_path, monkeypatch, form, mean):
    def solve(body):
        first, sign, second = re.search(r"(\d+) ([+-]) (\d+)", body["messages"][-1]["content"]).groups()
        return form.format(int(first) + int(sign + second))

    settings = {"name": "chain_sum", "options": {"max_terms": 2}}
    source = {"seeds": 6, "agent": "agl_ray.contrib:ReasoningGymAgent", "agent_config": settings}
    monkeypatch.chdir(tmp_path)
    Path("config.yaml").write_text(yaml.safe_dump({"model": {"name": "m"}, "data": {"val": {"sums": source}}}))
    with upstream(reply=solve) as server:
        result = run("eval", "config.yaml", "--hosted", "hosted_vllm/m", "--api-base", server.url, "-k", 2, "--json")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["mean"] == mean
    assert len({body["messages"][-1]["content"] for body in server.requests}) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "agent_config.name: Field required"),
        ({"name": "chain_summ"}, "has no 'chain_summ'. Did you mean chain_sum"),
        ({"name": "chain_sum", "max_terms": 2}, "agent_config.max_terms: unknown key.*options"),
        ({"name": "chain_sum", "options": {"terms": 2}}, "has no 'terms'. It has min_terms"),
        ({"name": "chain_sum", "options": {"max_terms": 0}}, "max_terms must be"),
        ({"name": "countdown"}, "run the model's answer as Python"),
        ({"name": "ransom_note"}, "different puzzles for one seed"),
    ],
)
def test_a_puzzle_that_cannot_be_used_is_refused(settings, said):
    with pytest.raises(agl.InputError, match=said):
        ReasoningGymAgent(settings)


@pytest.mark.slow
def test_every_scorer_that_runs_the_answer_is_refused():
    from reasoning_gym.factory import DATASETS

    runs_text = re.compile(r"(?<![\w.])(eval|exec)\(|(parse_expr|sympify)\(answer")
    found = {name for name, (kind, _) in DATASETS.items() if runs_text.search(inspect.getsource(kind.score_answer))}
    # The first evaluates only the package's own answer, and the second calls other scorers.
    assert found - {"number_sorting"} | {"composite"} == set(RUN_THE_ANSWER)


@contextmanager
def openenv_server(kind, log):
    def is_up():
        assert is_running(process), log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    url = f"http://127.0.0.1:{(port := free_port())}"
    with started(
        [ROOT / ".venv-openenv/bin/python", "-P", ROOT / "tests/support/openenv_server.py", port, kind], log
    ) as process:
        wait_until(is_up)
        yield url


@pytest.mark.full
@pytest.mark.parametrize("kind", ["text", "json"])
async def test_rollouts_take_turns_at_an_openenv_server_and_earn_its_rewards(fit, exported, tmp_path, kind):
    with openenv_server(kind, tmp_path / "log") as url:
        agent = OpenEnvAgent({"url": url, "observation_field": "prompt" if kind == "text" else None})
        (step,) = await fit(agent, "algorithm.name=gigpo", "sampler.max_tokens=40", tasks=[{"seed": 3}, {"seed": 4}])
        with pytest.raises(agl.InputError, match="has prompt, left, and no text"):
            OpenEnvAgent({"url": url, "observation_field": "text"}).task_checker().__enter__()
    assert (step["rollouts/succeeded"], step["rollouts/retried"], step["calls/forked"]) == (8, 0, 0)
    for rollout in exported():
        replies, seed = [call["text"] for call in rollout["calls"]], rollout["task"]["seed"]
        actions = replies if kind == "text" else [json.loads(reply)["way"] for reply in replies]
        assert len(actions) == 2 and rollout["reward"] == sum(map(len, actions))
        prompt = AutoTokenizer.from_pretrained(fit.model).decode(rollout["calls"][0]["prompt_ids"])
        assert f"seed {seed}" in prompt and "hidden" not in prompt and ('"left": 2' in prompt) == (kind == "json")

    with pytest.raises(agl.InputError, match=r"agent_config.url: no OpenEnv server answers"):
        agent.task_checker().__enter__()
