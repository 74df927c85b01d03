"""Trains the model behind OpenCode on task folders, through a swarm server."""

import argparse
import asyncio
import itertools
import json
import math
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from gate import gate
from sandboxes import choose_sandbox
from task_folders import TaskFolder, read_tasks

import agl_ray as agl
from agl_ray.swarm import AgentJetJob, Episode, PeriodicDrainThreadPoolExecutor, SwarmClient, SwarmStopped, Task

HERE = Path(__file__).parent.resolve()
SWITCHED_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE", "PROJECT_CONFIG")
OPENCODE = [
    *("env", "HOME=/tmp/opencode", "OPENCODE_CONFIG=/agl/io/opencode.json", "BUN_BE_BUN=1"),
    *(f"OPENCODE_DISABLE_{name}=1" for name in SWITCHED_OFF),
    *("/agl/opencode", "/agl/io/inside.js"),
]


async def play(task: TaskFolder, episode: Episode, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(prefix="agl-", ignore_cleanup_errors=True) as name:
        io, logs = Path(name, "io"), Path(name, "logs")
        io.mkdir(), logs.mkdir()
        (io / "instruction.md").write_text(task.instruction)
        shutil.copy(HERE / "inside.js", io), shutil.copy(options.config, io / "opencode.json")
        sandbox = options.sandbox(task, Path(name), options.verifier_network)
        try:
            try:
                async with gate(io / "gate.sock", episode.base_url, episode.api_key):
                    ran = await sandbox.run(OPENCODE, {"/agl/io": io, "/agl/opencode": options.opencode})
                if ran.returncode:  # it is still scored: outgrowing the context, say, is the model's doing
                    said = ran.stdout[-500:] + ran.stderr[-500:]
                    print(f"{task.path.name}: OpenCode exited with {ran.returncode}: {said!a}")
                episode.log_metrics = {"timed_out": 0, "opencode_failed": bool(ran.returncode)}
            except TimeoutError:
                episode.log_metrics = {"timed_out": 1, "opencode_failed": 0}
            verdict = await sandbox.verify(logs)
        finally:
            await sandbox.close()
        if verdict.returncode:
            raise RuntimeError(
                f"{task.path.name}: its verifier exited with {verdict.returncode}: {verdict.stderr[-1000:]!a}"
            )
        with suppress(OSError, ValueError):
            if not (logs / "reward.txt").is_symlink() and math.isfinite(
                reward := float((logs / "reward.txt").read_text())
            ):
                episode.reward = reward
                return
        # The episode then ends without a reward, and is not trained on.
        print(f"{task.path.name}: its verifier wrote no number to reward.txt: {verdict.stderr[-1000:]!a}")


def train(options: argparse.Namespace) -> None:
    tasks, options.sandbox = read_tasks(options.tasks), choose_sandbox(options.sandbox)
    if not (program := shutil.which(options.opencode)):
        raise agl.InputError(f"There is no {options.opencode}. Install it: see recipes/opencode/README.md.")
    options.opencode = Path(program).resolve()
    try:
        json.loads(options.config.read_bytes())
    except (OSError, ValueError) as error:
        raise agl.InputError(f"--config: {options.config} cannot be read as JSON: {error}.") from None
    for task in tasks:
        options.sandbox.prepare(task)
    print(f"{len(tasks)} tasks, in {options.sandbox.__name__}.", flush=True)

    client = SwarmClient(options.server)
    client.auto_sync_train_config_and_start_engine(AgentJetJob(model=options.model))
    run = client.get_engine_status()[1]

    def rollout(task: TaskFolder) -> float:
        idle_s = task.agent_timeout_s + task.verifier_timeout_s + 60
        with client.episode(Task(task_id=task.path.name, main_query=task.instruction), idle_s) as episode:
            asyncio.run(play(task, episode, options))
        print(f"{task.path.name}: reward {episode.reward:g}", flush=True)
        return episode.reward

    batch = run["batch_size"] * run["num_repeat"]
    episodes = (task for task in itertools.cycle(tasks) for _ in range(run["num_repeat"]))
    with suppress(SwarmStopped), PeriodicDrainThreadPoolExecutor(batch, options.parallel, auto_retry=False) as executor:
        for count, task in enumerate(itertools.islice(episodes, options.episodes)):
            _, rewards = executor.submit_with_periodic_drain(rollout, task)
            if count and count % batch == 0 and not rewards:
                raise agl.RunError("No episode of a whole batch worked. The errors are above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="http://127.0.0.1:10086")
    parser.add_argument("--tasks", type=Path, default=HERE / "tasks", help="a task's folder, or a folder of them")
    parser.add_argument("--model", help="for a server that was started without one")
    parser.add_argument("--episodes", type=int, help="stop after this many, and not only when the run ends")
    parser.add_argument("--parallel", type=int, default=4, help="episodes at once")
    parser.add_argument("--sandbox", choices=["auto", "docker", "bwrap"], default="auto")
    parser.add_argument("--verifier-network", action="store_true", help="for verifiers that install packages")
    parser.add_argument("--opencode", default=str(HERE / "node_modules/.bin/opencode"), help="the program")
    parser.add_argument("--config", type=Path, default=HERE / "opencode.json", help="OpenCode's config")
    try:
        train(parser.parse_args())
    except (agl.InputError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, agl.InputError) else 1)


if __name__ == "__main__":
    main()
