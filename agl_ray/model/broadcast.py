"""Sends a folder's weights from one process to many: by NCCL between GPUs, and by gloo without them.

Each transfer forms its own process group, never the default one, so a lost member spoils only that transfer.
"""

import json
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

from agl_ray.model.torch_private import new_process_group
from agl_ray.types.calls import Channel


def send(folder: Path, channel: Channel, listener: int, device: torch.device) -> None:
    """`listener` is this process's socket at the channel's address."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(file, "pt")) for file in sorted(folder.glob("*.safetensors"))]
        tensors = {name: file.get_tensor(name) for file in files for name in file.keys()}  # noqa: SIM118 (no dict)
        store = _store(channel, is_master=True, master_listen_fd=listener, wait_for_workers=False)
        store.set("manifest", json.dumps([(name, str(each.dtype), each.shape) for name, each in tensors.items()]))
        with _group(store, 0, channel, device) as group:
            for tensor in tensors.values():
                group.broadcast(tensor.to(device), 0).wait(timedelta(seconds=channel.timeout_s))


def receive(channel: Channel, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    store = _store(channel)
    if (rank := store.add("ranks", 1)) > channel.receivers:
        raise RuntimeError("The broadcast has all its receivers already.")
    manifest = json.loads(store.get("manifest"))
    with _group(store, rank, channel, device) as group:
        for name, dtype, shape in manifest:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)
            group.broadcast(tensor, 0).wait(timedelta(seconds=channel.timeout_s))
            yield name, tensor


def _store(channel: Channel, **options: Any) -> dist.Store:
    return dist.TCPStore(channel.host, channel.port, timeout=timedelta(seconds=channel.timeout_s), **options)


@contextmanager
def _group(store: dist.Store, rank: int, channel: Channel, device: torch.device) -> Iterator[Any]:
    store.set(f"arrived-{rank}", "")
    store.wait([f"arrived-{each}" for each in range(1 + channel.receivers)])  # NCCL's own start has no deadline
    cpu_address = None if device.type == "cuda" else _own_address(channel)
    group = new_process_group(store, rank, 1 + channel.receivers, timedelta(seconds=channel.timeout_s), cpu_address)
    try:
        yield group
    except BaseException:
        group.abort()
        raise
    group.shutdown()


def _own_address(channel: Channel) -> str:
    with socket.socket(socket.AF_INET6 if ":" in channel.host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((channel.host, channel.port))  # only asks for the route
        return probe.getsockname()[0]
