"""Streams weights from the learner's ranks to the replicas, a bucket at a time: by NCCL, or by gloo without GPUs.

Each transfer forms its own process groups, never the default one, so a lost member spoils only that transfer.
"""

import json
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from agl_ray.model.torch_private import new_process_group
from agl_ray.types.calls import Channel


class LostMemberError(RuntimeError):
    """A member of a broadcast did not arrive, or has gone."""


@dataclass(frozen=True)
class Route:
    """One process group: a sender, and the receivers that it serves."""

    sender: int
    receivers: list[int]
    through_host: bool


def plan_routes(senders: Sequence[str], receivers: Sequence[str]) -> list[Route]:
    """Each member is given as the name of its GPU, or as "" if it has none.

    NCCL refuses two members on one GPU. So a replica that shares the first rank's GPU is served by the second rank, or
    through host memory if there is none.
    """
    beside = [number for number, gpu in enumerate(receivers) if gpu == senders[0] or "" in (gpu, senders[0])]
    elsewhere = [number for number in range(len(receivers)) if number not in beside]
    by_second = len(senders) > 1 and all(senders) and all(receivers)
    routes = Route(0, elsewhere, through_host=False), Route(int(by_second), beside, through_host=not by_second)
    return [route for route in routes if route.receivers]


def send(
    buckets: Iterable[dict[str, Tensor]], channel: Channel, sender: int, listener: int | None, device: torch.device
) -> None:
    """`listener` is sender 0's socket at the channel's address. An error of `buckets` itself is raised as it is."""
    own_errors: list[RuntimeError] = []

    def watched() -> Iterator[dict[str, Tensor]]:
        try:
            for bucket in buckets:  # noqa: UP028 (`yield from` would close them too, and the caller needs the rest)
                yield bucket
        except RuntimeError as error:
            own_errors.append(error)
            raise

    try:
        _send(watched(), channel, sender, listener, device)
    except RuntimeError as error:
        if own_errors:
            raise
        raise LostMemberError(str(error)) from None


def _send(
    buckets: Iterable[dict[str, Tensor]], channel: Channel, sender: int, listener: int | None, device: torch.device
) -> None:
    store = _store(channel, is_master=sender == 0, master_listen_fd=listener, wait_for_workers=False)
    routes = [route for route in _meet(store, f"sender-{sender}", channel, device) if route.sender == sender]
    with ExitStack() as stack:
        groups = [stack.enter_context(_group(store, route, 0, channel)) for route in routes]
        number = 0
        for bucket in buckets:
            store.set(f"bucket-{sender}-{number}", json.dumps([(n, str(t.dtype), t.shape) for n, t in bucket.items()]))
            for route, group in zip(routes, groups, strict=True):
                place = "cpu" if route.through_host else device
                _broadcast(group, [tensor.to(place).contiguous() for tensor in bucket.values()], channel)
            number += 1
        store.set(f"bucket-{sender}-{number}", "[]")
        store.set(f"done-sender-{sender}", "")
        if sender == 0:  # the store ends with this call
            store.wait([f"done-{member}" for member in _members(channel)])


def receive(channel: Channel, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    store = _store(channel)
    number = store.add("receivers", 1) - 1
    route = next(each for each in _meet(store, f"receiver-{number}", channel, device) if number in each.receivers)
    with _group(store, route, 1 + route.receivers.index(number), channel) as group:
        place, buckets = "cpu" if route.through_host else device, 0
        while listed := json.loads(store.get(f"bucket-{route.sender}-{buckets}")):
            bucket = {
                name: torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=place)
                for name, dtype, shape in listed
            }
            _broadcast(group, list(bucket.values()), channel)
            yield from ((name, tensor.to(device)) for name, tensor in bucket.items())
            buckets += 1
        store.set(f"done-receiver-{number}", "")


def _broadcast(group: Any, tensors: list[Tensor], channel: Channel) -> None:
    for work in [group.broadcast(tensor, 0) for tensor in tensors]:
        work.wait(timedelta(seconds=channel.timeout_s))


def _store(channel: Channel, **options: Any) -> dist.Store:
    return dist.TCPStore(channel.host, channel.port, timeout=timedelta(seconds=channel.timeout_s), **options)


def _members(channel: Channel) -> list[str]:
    senders = [f"sender-{number}" for number in range(channel.senders)]
    return senders + [f"receiver-{number}" for number in range(channel.receivers)]


def _meet(store: dist.Store, member: str, channel: Channel, device: torch.device) -> list[Route]:
    """Waits for all members, since NCCL's own start has no deadline."""
    store.set(f"gpu-{member}", _gpu_name(device))
    gpus = [store.get(f"gpu-{each}").decode() for each in _members(channel)]
    return plan_routes(gpus[: channel.senders], gpus[channel.senders :])


def _gpu_name(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


@contextmanager
def _group(store: dist.Store, route: Route, rank: int, channel: Channel) -> Iterator[Any]:
    own_store = dist.PrefixStore(f"route-{route.receivers[0]}", store)
    size, timeout = 1 + len(route.receivers), timedelta(seconds=channel.timeout_s)
    group = new_process_group(own_store, rank, size, timeout, _own_address(channel) if route.through_host else None)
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
