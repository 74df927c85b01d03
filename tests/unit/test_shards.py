"""Several ranks over gloo: each reads and writes only its share, and may compute only a part of each pack."""

import socket

import pytest
import torch

from agl_ray.model import broadcast
from agl_ray.model.broadcast import Route, plan_routes
from agl_ray.types.calls import Channel
from tests.support.batches import backward, gradient_of, mixed_batch, plain_gradient, relative_error, step
from tests.support.models import plain_model, tensors_in, write_tiny_model
from tests.support.rank import CRITICS, ppo_gradient, run_ranks
from tests.support.seeing import SeeingBatch, write_seeing_model
from tests.support.shards import LOADED, SEEING, SPLIT
from tests.unit.test_learner import EXACT, start


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.full)])
def ran(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for kind in {*LOADED, *(kind for kind, _ in SPLIT.values())}:
        write_tiny_model(folder / kind, kind)
    for family, _ in SEEING.values():
        write_seeing_model(folder / family, family)
    alone = start(folder / "shared_expert", "train.lr=1e-3")
    step(alone, *mixed_batch(folder / "shared_expert"))
    alone.save(folder / "of one")
    run_ranks("tests.support.shards", folder, request.param)
    return folder, request.param, torch.load(folder / "results.pt")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks run on the CPU")
def test_the_ranks_give_what_one_rank_gives(ran):
    """One test, so that the ranks are started once however the tests are divided among processes."""
    folder, count, results = ran
    for kind in LOADED:
        base, loaded = tensors_in(folder / kind), tensors_in(folder / f"{kind} as loaded")
        assert relative_error(loaded, base) == 0, kind
        assert len(list((folder / f"{kind} as loaded").glob("*.safetensors"))) > 1
        plain = plain_gradient(folder / kind, *mixed_batch(folder / kind))
        expected = {name: each for name, each in plain.items() if each is not None}
        assert relative_error(results[f"whole {kind}"], expected) < EXACT, kind

    for name, (kind, overrides) in SPLIT.items():
        alone, (gradient, metrics, longest) = start(folder / kind, *overrides), results[f"split {name}"]
        expected = backward(alone, *mixed_batch(folder / kind))
        assert relative_error(gradient, gradient_of(alone)) < EXACT, name
        assert metrics["train/loss"] == pytest.approx(expected["train/loss"], abs=1e-5), name
        assert longest <= (metrics["tokens/computed"] + 1) // 2, name
    for kind, overrides in CRITICS.items():
        expected = ppo_gradient(start(folder / "llama", *overrides), *mixed_batch(folder / "llama"))
        assert relative_error(results[f"critic {kind}"], expected) < EXACT, kind
    for name, (family, _) in SEEING.items():
        plain = SeeingBatch(folder / family).plain_gradient()
        assert relative_error(results[name], {key: plain[key] for key in results[name]}) < EXACT, name
    assert results["bf16"]["train/updated"] == 1 and results["bf16"]["policy/logprob_gap"] < 0.1

    model = folder / "shared_expert"
    assert results["read"]["model"] < 1.2 * (folder / "of one/model/model.safetensors").stat().st_size / count
    alone = start(model, "train.lr=1e-3", checkpoint=folder / "of one")
    step(alone, *mixed_batch(model))
    resumed = start(model, "train.lr=1e-3", checkpoint=folder / "of several")
    for learner, name in ((alone, "alone"), (resumed, "resumed")):
        step(learner, *mixed_batch(model))
        learner.export(folder / name)
    assert relative_error(tensors_in(folder / "resumed"), tensors_in(folder / "alone")) < EXACT
    assert relative_error(plain_model(folder / "of several/model").state_dict(), plain_model(model).state_dict()) < 0.1


@pytest.mark.parametrize(
    ("senders", "receivers", "routes"),
    [
        (["", ""], ["", ""], [Route(0, [0, 1], through_host=True)]),
        (["a", "b"], ["c", "d"], [Route(0, [0, 1], through_host=False)]),
        (["a", "b"], ["b", "a", "c"], [Route(0, [0, 2], through_host=False), Route(1, [1], through_host=False)]),
        (["a"], ["a"], [Route(0, [0], through_host=True)]),
    ],
)
def test_no_nccl_group_has_two_members_on_one_gpu(senders, receivers, routes):
    assert plan_routes(senders, receivers) == routes


def test_a_lost_replica_is_told_apart_from_a_fault_of_the_ranks():
    def out_of_memory():
        raise torch.OutOfMemoryError("while gathering")
        yield

    def send(buckets, receivers):
        listener = socket.create_server(("127.0.0.1", 0))
        channel = Channel(*listener.getsockname(), senders=1, receivers=receivers, timeout_s=0.2)
        broadcast.send(buckets, channel, 0, listener.detach(), torch.device("cpu"))

    with pytest.raises(broadcast.LostMemberError):
        send(untouched := (each for each in [{}]), receivers=1)
    assert list(untouched) == [{}]
    with pytest.raises(torch.OutOfMemoryError):
        send(out_of_memory(), receivers=0)
