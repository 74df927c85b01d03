"""FSDP2: the process group, sharding a policy, and moving or gathering its state."""

import functools
import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from agl_ray.model.storage import ReadSpans
from agl_ray.training.learner.policy import Policy
from agl_ray.training.learner.rounding import own_shard, own_span

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Rank:
    """One learner process's place among the ranks, and how it finds the others."""

    index: int = 0
    count: int = 1
    rendezvous: Path | tuple[str, int] | None = None  # on one node, a fresh file; else rank 0's address
    listener: int | None = None  # rank 0's socket at that address
    interface: str = "lo0" if sys.platform == "darwin" else "lo"


def join_ranks(rank: Rank, device: torch.device) -> None:
    if dist.is_initialized():
        return
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, rank.interface)
    store: dist.Store = dist.HashStore()
    if isinstance(rank.rendezvous, tuple):  # with a socket of ours, since torch's own would listen on every interface
        store = dist.TCPStore(
            *rank.rendezvous, rank.count, rank.index == 0, _COLLECTIVE_TIMEOUT, master_listen_fd=rank.listener
        )
    elif rank.count > 1:
        store = dist.FileStore(str(rank.rendezvous), rank.count)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank.index, world_size=rank.count, timeout=_COLLECTIVE_TIMEOUT)


class ShardedWeights:
    """Shards fp32 master weights over the ranks. The arithmetic runs in `dtype`, and gradients add up in fp32."""

    def __init__(
        self, policy: Policy, read: ReadSpans, device: torch.device, dtype: torch.dtype, offloads: bool
    ) -> None:
        """`policy` has no weights yet. If it `offloads`, the shards and their gradient stay in host memory."""
        self._policy, self._offloads = policy, offloads
        for parameter in policy.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offloads else OffloadPolicy()
        for module in [*policy.blocks, policy]:
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        buffers = [(layer, *each) for layer in policy.modules() for each in layer.named_buffers(recurse=False)]
        policy.to_empty(device="cpu" if offloads else device)
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer.to(device))
        shards = dict(policy.model.named_parameters())
        with torch.no_grad():
            for name, flat in read({name: own_span(shard) for name, shard in shards.items()}):
                own_shard(shards[name]).view(-1).copy_(flat)

    def masters(self) -> dict[str, torch.Tensor]:
        self._reshard()
        return {name: each for name, each in self._policy.model.named_parameters() if each.requires_grad}

    def state(self) -> dict[str, torch.Tensor]:
        self._reshard()
        return self._policy.model.state_dict(keep_vars=True)

    def follow_masters(self) -> None:
        """Makes the next pass gather the weights afresh."""
        self._reshard()

    def move(self, device: torch.device) -> None:
        self._reshard()
        if not self._offloads:
            self._policy.to(device)

    def _reshard(self) -> None:
        """Drops the weights that a forward pass has left gathered."""
        module: Any
        for module in [*self._policy.blocks, self._policy]:
            module.reshard()


def gathered(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A whole weight, on every rank. A buffer keeps its own precision, as it does in the learner's passes."""
    whole = tensor.detach().to(device, dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype)
    return whole.full_tensor() if isinstance(whole, DTensor) else whole


@functools.cache
def background_group() -> Any:
    """For the thread that writes checkpoints. Its collectives must not mix with those of training."""
    return dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
