"""FSDP2: the process group, sharding a policy, and moving or gathering its state."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from agl_ray.training.learner.policy import Policy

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

    def __init__(self, policy: Policy, device: torch.device, dtype: torch.dtype) -> None:
        self._policy = policy
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*policy.blocks, policy]:
            # One block at a time, so that no rank ever holds the whole model in fp32.
            for parameter in module.parameters():
                if parameter.requires_grad and not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.float()
            fully_shard(module, mesh=mesh, mp_policy=precision)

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
        self._policy.to(device)

    def _reshard(self) -> None:
        """Drops the weights that a forward pass has left gathered."""
        module: Any
        for module in [*self._policy.blocks, self._policy]:
            module.reshard()


def gather_weights(shards: Mapping[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Gathers the shards into whole tensors on rank 0's CPU. Every rank must call it; the others get `{}`."""
    state: dict[str, torch.Tensor] = {}
    gathered: dict[int, torch.Tensor] = {}  # tied weights stay one tensor
    for name, tensor in shards.items():
        if id(tensor) not in gathered:
            whole: Any = tensor.detach()
            if isinstance(tensor, DTensor):
                whole = whole.to(dtype).full_tensor()
            gathered[id(tensor)] = whole.cpu() if dist.get_rank() == 0 else torch.empty(0)
        state[name] = gathered[id(tensor)]
    return state if dist.get_rank() == 0 else {}
