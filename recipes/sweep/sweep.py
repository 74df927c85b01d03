"""Tries several learning rates with Ray Tune, on a running cluster: sweep.py CONFIG [key=value ...]"""

import sys
from pathlib import Path

import ray
from omegaconf import OmegaConf
from ray import tune

import agl_ray as agl
from recipes.hello.agent import hello

SPACE = {"train.lr": tune.grid_search([1e-5, 1e-4])}
SWEEP = Path("runs/sweep").absolute()  # a trial has a working folder of its own


def trial(choices: dict, base: dict) -> None:
    """One run, in a folder of its own. Tune gets each validation, and may end the trial at any of them."""
    config = OmegaConf.create(base)
    folder = SWEEP / ",".join(f"{key}={value}" for key, value in choices.items())
    for key, value in (choices | {"run.dir": str(folder)}).items():
        OmegaConf.update(config, key, value)
    run, reported = agl.Trainer(algorithm=agl.GRPO(config)).start(hello), -1
    try:
        while True:
            state = run.wait(timeout=2)
            for step, metrics in run.metrics().iterrows():
                if step > reported and "val/reward" in metrics.dropna():
                    tune.report({"step": step, "folder": run.folder, **metrics.dropna().filter(like="val/")})
                    reported = step
            if state != "running":
                return
    finally:
        run.stop()


if __name__ == "__main__":
    file, *overrides = sys.argv[1:]
    base = agl.GRPO(file).config.model_dump()  # its paths are now absolute
    base = OmegaConf.to_container(OmegaConf.merge(base, OmegaConf.from_dotlist(overrides)))
    ray.init(address="auto", runtime_env={"env_vars": {"PYTHONPATH": str(Path.cwd())}})
    # A trial only drives its run, which reserves what it needs by itself.
    trainable = tune.with_resources(tune.with_parameters(trial, base=base), {"cpu": 0.1})
    results = tune.Tuner(
        trainable,
        param_space=SPACE,
        tune_config=tune.TuneConfig(metric="val/reward", mode="max", max_concurrent_trials=1),
        run_config=tune.RunConfig(name="tune", storage_path=str(SWEEP)),
    ).fit()
    if results.errors:
        sys.exit(f"{len(results.errors)} trials failed.")
    print(results.get_dataframe()[[*(f"config/{key}" for key in SPACE), "step", "val/reward"]].to_string(index=False))
    print("The best is", results.get_best_result().metrics["folder"])
