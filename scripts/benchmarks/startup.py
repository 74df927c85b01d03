"""From the command to the start of hello's first rollout, beside a bare Ray whose Serve loads the model."""

import sys
import tempfile
import time
from pathlib import Path

from figures import SEEDS, report, run_watched, spread
from training import command

from agl_ray.model.files import model_folder
from tests.support.configs import load_config

AGENT = """
import pathlib, agl_ray, openai

@agl_ray.rollout
def agent(task, llm):
    if not (mark := pathlib.Path(__file__).with_name("began")).exists():
        mark.touch()
    return 0.0
"""
BARE = """
import pathlib, sys
from ray import serve
from agl_ray.training.backends.ray.session import ray_session

@serve.deployment
class Model:
    def __init__(self):
        from transformers import AutoModelForCausalLM
        self.model = AutoModelForCausalLM.from_pretrained(FOLDER)

FOLDER = sys.argv[1]
with ray_session():
    serve.start(proxy_location="Disabled")
    serve.run(Model.bind(), route_prefix=None)
    pathlib.Path(sys.argv[2]).touch()
"""


def seconds_until(mark: Path, line: list[str]) -> float:
    began = time.time()
    run_watched(line, mark.with_name("log"), enough=mark.exists)
    return mark.stat().st_mtime - began


def main() -> None:
    model, ours, bare = model_folder(load_config("configs/hello.yaml").model.name), [], []
    for _ in SEEDS:
        with tempfile.TemporaryDirectory() as name:
            (agent := Path(name, "marker.py")).write_text(AGENT)
            line = command("configs/hello.yaml", Path(name, "run"), f"agent={agent}:agent")
            ours.append(seconds_until(Path(name, "began"), line))
            bare.append(seconds_until(mark := Path(name, "up"), [sys.executable, "-c", BARE, str(model), str(mark)]))
        print(f"ours {ours[-1]:.1f} s, bare {bare[-1]:.1f} s", flush=True)
    report(spread(bare)["median"] / spread(ours)["median"], ours_s=spread(ours), bare_s=spread(bare))


if __name__ == "__main__":
    main()
