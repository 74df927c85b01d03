"""Held-out reward against rollouts used, on eleven tasks, and the comparisons that the defaults rest on.

`scripts/bench learning [PART...]` trains what has no result yet, and prints a table for each part. `ratio` is the
rollouts that GRPO needs over those that distillation needs, if that part was run.
"""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean, median, stdev

import numpy as np
from learning_runs import FOLDER, Run, train_all

from agl_ray.runs.intervals import students_point

LARGER = "model.name=HuggingFaceTB/SmolLM2-360M-Instruct"
Table = dict[str, dict[str, Run]]  # by row and by task. The first row is what the others are compared with


def puzzle(name: str, seeds: int = 2000, **options: int) -> Run:
    settings = {"name": name, "options": options, "system_prompt": "Reply with the answer alone."}
    source = {"seeds": seeds, "agent": "agl_ray.contrib:ReasoningGymAgent", "agent_config": settings}
    return Run("configs/puzzles.yaml", (f"data.train={json.dumps({'puzzles': source})}",))


TO_CHOOSE_ON = {
    "sorting": Run("configs/puzzles.yaml"),
    "divisors": puzzle("gcd", max_value=40),
    "vault": Run("configs/vault.yaml", ("train.steps=8", "train.val_every=2")),
}
REVERSAL = puzzle("word_sequence_reversal", min_words=2, max_words=2)
SUMS = puzzle("chain_sum", min_terms=2, max_terms=2, min_digits=1, max_digits=1).but("sampler.max_tokens=4")
FAMILY = puzzle("family_relationships", min_family_size=3, max_family_size=3).but("sampler.max_tokens=4")
TO_CONFIRM_ON = {
    "sums": SUMS.but(LARGER, "train.lr=4e-5"),
    "reversal": REVERSAL.but("train.lr=5e-5"),
    "syllogisms": puzzle("syllogism").but("sampler.max_tokens=4"),
    "shop": Run("configs/shop.yaml", ("train.val_every=3",)),
}
# The 135M model almost never names the person, and the 360M one sometimes does.
NO_SIGNAL = puzzle("needle_haystack", min_num_statements=2, max_num_statements=2).but("sampler.max_tokens=6")
NOT_COMPARED_ON = {
    "needles": NO_SIGNAL.but(LARGER, "train.lr=4e-5"),
    "reversal-360M": REVERSAL.but(LARGER, "train.lr=4e-5"),
    "family": FAMILY.but(LARGER, "train.lr=4e-5"),
    "ScienceWorld": Run("configs/scienceworld_cpu.yaml", ("train.val_every=4",)),
}


def table(tasks: dict[str, Run], rows: dict[str, list[str]]) -> Table:
    return {row: {name: run.but(*overrides) for name, run in tasks.items()} for row, overrides in rows.items()}


def advantages(tasks: dict[str, Run]) -> Table:
    rows = {"defaults": [], "no division": ["algorithm.divide_by_std=false"]}
    rows["token_mean"] = ["algorithm.aggregation=token_mean"]
    return table(tasks, rows) | {"fp32 head": {name: run.but(has_fp32_head=True) for name, run in tasks.items()}}


def losses(tasks: dict[str, Run]) -> Table:
    """With one update in a step, ratios differ from 1 only by rounding, and the losses hardly differ."""
    cispo = ["algorithm.loss=cispo", "algorithm.clip_low=1", "algorithm.clip_high=4"]
    rows = {"clip": [], "cispo": cispo, "dppo": ["algorithm.loss=dppo"]}
    return table({name: run.but("train.mini_batches=4") for name, run in tasks.items()}, rows)


def only(rows: Table, *names: str) -> Table:
    """The default and its best rival on the first half of the tasks."""
    return {name: rows[name] for name in names}


def rates(each: list[float], *overrides: str) -> Table:
    rows = {f"{rate:g}": [*overrides, f"train.lr={rate:.1e}"] for rate in each}
    return table({"sorting": TO_CHOOSE_ON["sorting"]}, rows)


def distillation(name: str, task: Run, teacher: Run) -> Table:
    """GRPO also runs with small batches, which may use each rollout better."""
    train_all([teacher])
    often = ["train.steps=16", "train.val_every=2"]
    distill = ["algorithm.name=distill", f"teacher.name={teacher.weights}", "algorithm.group_size=1"]
    rows = {
        "GRPO": [],
        "GRPO, 2 groups of 4": [*often, "train.batch_size=2", "algorithm.group_size=4"],
        "distill, 4 rollouts": [*often, *distill, "train.batch_size=4"],
    }
    return table({name: task}, rows)


def curriculum(source: dict, *overrides: str, seeds: int) -> Table:
    sources = {"puzzles": source | {"agent": "../scripts/benchmarks/mostly_hopeless.py:agent"}}
    task = Run("configs/puzzles.yaml", (f"data.train={json.dumps(sources)}", *overrides), seeds=seeds)
    return table({"mostly hopeless": task}, {"usual order": [], "curriculum": ["train.curriculum=true"]})


def with_questions() -> dict:
    """The tasks of `ONLY_SEEDS`, each with its question, as a data set would have them."""
    from mostly_hopeless import agent

    FOLDER.mkdir(parents=True, exist_ok=True)
    tasks = ({"seed": seed, "question": agent.question(seed)} for seed in range(ONLY_SEEDS["seeds"]))
    (FOLDER / "questions.jsonl").write_text("".join(f"{json.dumps(task)}\n" for task in tasks))
    return {"path": str(FOLDER / "questions.jsonl")}


ONLY_SEEDS = {"seeds": 200}
ONE_EPOCH = "train.steps=24", "train.val_every=4", "train.lr=5e-5"
THREE_EPOCHS = "train.steps=75", "train.val_every=5", "train.lr=1e-5"
TEACHERS = {
    "distill": TO_CHOOSE_ON["vault"].but("run.seed=100", "train.steps=10", is_teacher=True),
    "distill-without-signal": NO_SIGNAL.but("run.seed=100", LARGER, "train.lr=4e-5", is_teacher=True),
}
VARIANTS = {name: [f"algorithm.variant={name}"] for name in ("rloo", "dr_grpo", "dapo", "gspo", "cispo")}
PARTS: dict[str, Callable[[], Table]] = {
    "suite": lambda: {"GRPO": TO_CHOOSE_ON | TO_CONFIRM_ON | NOT_COMPARED_ON},
    "advantages": lambda: advantages(TO_CHOOSE_ON),
    "losses": lambda: losses(TO_CHOOSE_ON),
    "confirm-advantages": lambda: only(advantages(TO_CONFIRM_ON), "defaults", "no division"),
    "confirm-losses": lambda: only(losses(TO_CONFIRM_ON), "clip", "dppo"),
    "variants": lambda: table({"vault": TO_CHOOSE_ON["vault"]}, {"GRPO": [], **VARIANTS}),
    "empo2": lambda: table({"vault": Run("configs/vault-empo2.yaml")}, {"GRPO": ["algorithm.name=grpo"], "EMPO2": []}),
    "distill": lambda: distillation("vault", TO_CHOOSE_ON["vault"], TEACHERS["distill"]),
    "distill-without-signal": lambda: distillation("needles", NO_SIGNAL, TEACHERS["distill-without-signal"]),
    "curriculum": lambda: curriculum(with_questions(), *ONE_EPOCH, seeds=24),
    "curriculum-seeds": lambda: curriculum(ONLY_SEEDS, *ONE_EPOCH, seeds=6),
    "curriculum-epochs": lambda: curriculum(ONLY_SEEDS, *THREE_EPOCHS, seeds=6),
    "rates": lambda: rates([1e-6, 5e-5, 2e-4]),
    "rates-lora": lambda: rates([5e-4], "model.lora_rank=16"),
    "rates-360M": lambda: rates([2e-5], LARGER),
}


def with_seeds(run: Run) -> Iterator[Run]:
    return (run.but(f"run.seed={seed}") for seed in range(run.seeds))


def curve(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The training rollouts that had been used at each validation, and its score."""
    steps = run.result()["steps"]
    used = np.cumsum([step.get("rollouts/succeeded", 0) + step.get("rollouts/failed", 0) for step in steps])
    validated = [place for place, step in enumerate(steps) if "val/reward" in step]
    return used[validated], np.array([steps[place]["val/reward"] for place in validated])


def mean_score(run: Run) -> float:
    """Over the validations after the first. It counts both how far and how soon a run learns."""
    return float(curve(run)[1][1:].mean())


def with_interval(values: list[float], form: str = ".2f") -> str:
    return f"{fmean(values):{form}} ± {students_point(len(values) - 1) * stdev(values) / math.sqrt(len(values)):.2f}"


def print_curves(rows: Table) -> None:
    for row, tasks in rows.items():
        for name, run in tasks.items():
            used, scores = (np.array(each) for each in zip(*map(curve, with_seeds(run)), strict=True))
            points = (f"{at:.0f}: {with_interval(list(each))}" for at, each in zip(used.mean(0), scores.T, strict=True))
            print(f"  {row}, {name}:", "   ".join(points))


def print_comparison(rows: Table) -> None:
    """Each row's mean score on each task, and its gain over the first row, paired by task and seed."""
    scores = {row: [list(map(mean_score, with_seeds(run))) for run in tasks.values()] for row, tasks in rows.items()}
    first = next(iter(rows))
    print(f"| | {' | '.join(rows[first])} | Gain |")
    for row, by_task in scores.items():
        gain = "" if row == first else with_interval(list(np.subtract(by_task, scores[first]).flat), "+.2f")
        print(f"| {row} | {' | '.join(map(with_interval, by_task))} | {gain} |")


def rollouts_to_reach(runs: Iterable[Run], score: float) -> float:
    """By their mean curve, with straight lines between its validations. Infinite if it never does."""
    used, scores = (np.mean(each, 0) for each in zip(*map(curve, runs), strict=True))
    place = next((place for place in range(1, len(scores)) if scores[place] >= score), None)
    pair = slice(place - 1, place + 1) if place else None
    return float(np.interp(score, scores[pair], used[pair])) if pair else math.inf


def goal_of(name: str, rows: Table) -> float:
    """Nine tenths of the teacher's score, or else of the first row's last."""
    if name in TEACHERS:
        return 0.9 * curve(TEACHERS[name])[1][-1]
    (first,) = next(iter(rows.values())).values()
    return 0.9 * fmean(curve(each)[1][-1] for each in with_seeds(first))


def print_rollouts_needed(rows: Table, goal: float) -> list[float]:
    """Returns each row's count by its mean curve. One seed that is stuck moves that far, so each is shown too."""
    needed = []
    for row, tasks in rows.items():
        runs = list(with_seeds(*tasks.values()))
        needed.append(rollouts_to_reach(runs, goal))
        each = [rollouts_to_reach([run], goal) for run in runs]
        by_seed = " ".join(f"{count:.0f}" for count in each)
        print(f"{row} reaches {goal:.2f} in {needed[-1]:.0f} rollouts. By seed: {by_seed}; median {median(each):.0f}")
    return needed


def main(names: list[str]) -> None:
    if unknown := set(names) - PARTS.keys():
        sys.exit(f"No part is named {min(unknown)}. There are: {', '.join(PARTS)}.")
    figures = {}
    for name in names or PARTS:
        rows = PARTS[name]()
        train_all(each for tasks in rows.values() for run in tasks.values() for each in with_seeds(run))
        print(f"\n{name}")
        print_curves(rows)
        print_comparison(rows)
        if name in TEACHERS or name.startswith("curriculum"):
            *baselines, ours = print_rollouts_needed(rows, goal_of(name, rows))
            ratio = min(baselines) / ours
            figures["ratio" if name == "distill" else f"{name}_ratio"] = (
                round(ratio, 2) if math.isfinite(ratio) else None
            )
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1:])
