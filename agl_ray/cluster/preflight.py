"""What can be refused before Ray starts. The weights are fetched last."""

import ray

from agl_ray.cluster.packing import PackedCrew
from agl_ray.cluster.placement import check_engine
from agl_ray.cluster.runtime_env import check_runtime_env
from agl_ray.cluster.session import joins_a_cluster, ray_session
from agl_ray.loop.backend import Plan
from agl_ray.model.files import has_weights, model_folder
from agl_ray.runner import LitAgentRunner
from agl_ray.types import InputError


def check_before_ray(plan: Plan) -> None:
    check_engine(plan.config)
    check_runtime_env(plan.config.rollout.runtime_env or {})
    if plan.crew:
        if not isinstance(plan.crew.runner, LitAgentRunner):
            raise InputError("runner: training on Ray needs a LitAgentRunner. Start any other as an outside runner.")
        PackedCrew.of(plan.crew)
    folder = model_folder(plan.config.model.name, weights=False)
    if not has_weights(folder) and _is_one_machine():
        from agl_ray.model.size import check_fits

        check_fits(folder, plan.config)
    if plan.config.algorithm.name == "empo2":
        model_folder(plan.config.tips.encoder, key="tips.encoder")
    model_folder(plan.config.model.name)


def _is_one_machine() -> bool:
    if not joins_a_cluster():
        return True
    with ray_session():
        return sum(node["Alive"] for node in ray.nodes()) == 1
