import pytest

from agl_ray import InputError
from agl_ray.training.backends.ray.placement import check_split, plan_layout
from tests.support.configs import load_config


def plan(gpus, *overrides, busy=0):
    config = load_config({"model": {"name": "owner/model"}}, overrides)
    return plan_layout(config, {"CPU": 2, "GPU": gpus}, {"CPU": 2, "GPU": gpus - busy})


@pytest.mark.parametrize(
    ("gpus", "overrides", "shares"),
    [
        (0, [], False),
        (1, [], True),
        (2, [], False),
        (3, ["sampler.engine=vllm", "sampler.tensor_parallel=2"], False),
        (2, ["sampler.share_gpus=true"], True),
        (4, ["sampler.engine=vllm", "learner.ranks=4", "sampler.replicas=2", "sampler.tensor_parallel=2"], True),
        (3, ["learner.ranks=2", "sampler.replicas=2"], True),
    ],
)
def test_gpus_are_shared_when_there_are_too_few(gpus, overrides, shares):
    layout = plan(gpus, *overrides)
    assert (layout.gpus, layout.shares_gpus) == (gpus > 0, shares)


@pytest.mark.parametrize(
    ("gpus", "busy", "overrides", "sums"),
    [
        (1, 0, ["sampler.share_gpus=false"], r"needs 2 GPUs: learner.ranks=1 \+ sampler.replicas=1.*1 free of 1"),
        (4, 2, ["learner.ranks=4"], r"needs 4 GPUs.*2 free of 4"),
        (2, 0, ["sampler.replicas=2"], r"sampler.replicas=2 cannot share"),
        (2, 0, ["sampler.tensor_parallel=2", "sampler.share_gpus=false"], r"needs 3 GPUs.*x sampler.tensor_parallel=2"),
        (
            3,
            0,
            ["sampler.tensor_parallel=2", "sampler.engine=torch"],
            r"sampler.tensor_parallel: that is only for vLLM",
        ),
        (0, 0, ["sampler.engine_args={max_num_seqs: 8}"], r"sampler.engine_args: that is only for vLLM"),
        (1, 0, ["sampler.engine_args={dtype: half}"], r"dtype comes from model.precision"),
        (1, 0, ["sampler.engine_args={logprobs_mode: raw}"], r"training depends on logprobs_mode"),
        (1, 0, ["sampler.engine=vllm", "model.lora_rank=1024"], r"adapters up to rank 512"),
        (3, 0, ["learner.ranks=3", "learner.sequence_parallel=2"], r"must divide learner.ranks, which is 3"),
        (0, 0, ["rollout.workers=40"], r"needs 2.6 CPUs.*rollout.workers=40.*2 free of 2"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_sums(gpus, busy, overrides, sums):
    with pytest.raises(InputError, match=sums):
        plan(gpus, *overrides, busy=busy)


def test_a_split_replica_needs_its_gpus_on_one_node():
    config = load_config({"model": {"name": "owner/model"}, "sampler": {"replicas": 3, "tensor_parallel": 2}})
    check_split(config, [0, 4, 3])
    with pytest.raises(InputError, match="the nodes have 3, 3, 1"):
        check_split(config, [3, 3, 1])
