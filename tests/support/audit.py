"""Checks a finished run against its store, which is read here with plain SQL."""

import asyncio
import json
import sqlite3
from collections import Counter
from contextlib import closing

import torch

from agl_ray.algorithm.weight_training import load_algorithm
from agl_ray.runs.folder import RunFolder
from agl_ray.store import SqliteLightningStore
from agl_ray.training.learner.sharding import Rank
from tests.support.configs import learner_of, load_config
from tests.support.models import tensors_in
from tests.support.runs import read_lines


def query(run, sql):
    with closing(sqlite3.connect(f"file:{run}/store.db?mode=ro", uri=True, timeout=30)) as db:
        return db.execute(sql).fetchall()


def acknowledged(run):
    """The training rollouts that the store has accepted so far, with the attempt that did them."""
    sql = "SELECT rollout_id, attempt_id FROM attempts JOIN rollouts USING (rollout_id) WHERE mode = 'train'"
    return set(query(run, f"{sql} AND attempts.status = 'succeeded' AND rollouts.status = 'succeeded'"))


def audit(run, tasks, accepted=frozenset(), notes=None):
    """`tasks` are exactly those that the run should have trained on. `notes` is the file of the agent `witness`."""
    config = load_config(run / "config.yaml")
    steps, train = [step for step in read_lines(run / "metrics.jsonl") if step["step"]], config.train
    assert [step["step"] for step in steps] == list(range(1, train.steps + 1)), "a step is missing, or there twice"
    assert max(step["staleness/max"] for step in steps) <= train.max_staleness
    assert max(step.get("policy/logprob_gap", 0) for step in steps) < 1e-3, "a replica served the wrong weights"

    rollouts = query(
        run,
        "SELECT rollout_id, group_id, input, trained_in, stale_in FROM rollouts JOIN groups USING (group_id) "
        "WHERE groups.mode = 'train'",
    )
    trained = [row for row in rollouts if row[3]]
    wanted = Counter({json.dumps(task): config.algorithm.group_size for task in tasks})
    assert Counter(row[2] for row in trained) == wanted, "a task was skipped, or trained twice"
    assert len({(row[1], row[3]) for row in trained}) == len(tasks), "a group is in two steps"

    assert accepted <= acknowledged(run), "an acknowledged rollout has gone"
    assert {name for name, _ in acknowledged(run)} <= {row[0] for row in rollouts if row[3] or row[4]}, "one is unused"
    dropped = len({row[1] for row in rollouts if row[4]})
    assert dropped == sum(step.get("groups/stale", 0) for step in steps), "a drop was not counted"
    if notes:
        calls = query(run, "SELECT rollout_id, attempt_id, text, reply FROM calls")
        # `reply` is what the agent got, if that is not the very text.
        recorded = {
            (*ids, (json.loads(reply) or {"content": json.loads(text)})["content"]) for *ids, text, reply in calls
        }
        assert set(map(tuple, read_lines(notes))) <= recorded, "an agent read a reply that is not recorded"
    assert_weights_follow_from_the_history(run, config)


def assert_weights_follow_from_the_history(run, config):
    """A new learner that takes each step once must arrive at the last checkpoint."""
    folder, algorithm = RunFolder.existing(run), load_algorithm(config)
    learner = learner_of(load_config(config, ["learner.ranks=1", "learner.sequence_parallel=1"]), Rank())

    def weights():
        state = learner.actor.trained()
        return torch.cat([state[name].detach().cpu().flatten() for name in saved])

    async def replay(store):
        nonlocal before_last
        for step in range(1, config.train.steps + 1):
            updates = algorithm.assign_credit(await store.get_groups(folder.id, step, "train"))
            before_last, learner.version = weights(), step - 1
            learner.learn(await store.get_trajectories([name for update in updates for name in update]), updates)

    saved, before_last = tensors_in(folder.checkpoints.by_step()[config.train.steps] / "model"), None
    with closing(SqliteLightningStore(folder.store)) as store:
        asyncio.run(replay(store))
    error = (torch.cat([tensor.flatten() for tensor in saved.values()]) - weights()).norm()
    assert error < 0.1 * (weights() - before_last).norm(), "the weights are not those of this history"
