"""A part's sign of life: its entry in the run folder, which a thread keeps writing afresh."""

import itertools
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import ray

from agl_ray.cluster.site import Site, keep_bounded

BEAT_S = 1.0


class Pulse:
    """`progress` returns None while the part is idle, and else something that changes as it gets on.

    If it blocks or raises, there is no beat.
    """

    def __init__(self, site: Site, role: str, index: int = 0) -> None:
        """Also sends this process's output to the run's logs."""
        self.progress: Callable[[], int | str | None] = lambda: "starting"
        self._site, self._role, self._index = site, role, index
        self._url_file = site.scratch / f"{role}-{index}.url"
        self._identity = {
            "role": role,
            "index": index,
            "pid": os.getpid(),
            "born": psutil.Process().create_time(),
            "node": socket.gethostname(),
            "node_id": ray.get_runtime_context().get_node_id(),
        }
        self._beats, self._lock = itertools.count(), threading.Lock()
        self._log = ((site.run.logs if site.shares_disk else site.scratch) / f"{role}-{index}.log").open("a+b")
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(self._log.fileno(), stream.fileno())
        self._sent = self._log.tell()
        self._beat()
        threading.Thread(target=self._go_on, name="agl-pulse", daemon=True).start()

    @property
    def url(self) -> str | None:
        """That of the process which this one replaces, until it announces its own."""
        return self._url_file.read_text() if self._url_file.exists() else None

    def announce(self, url: str) -> None:
        if url != self.url:
            self._url_file.write_text(url)
        self._beat()

    def _go_on(self) -> None:
        while True:
            time.sleep(BEAT_S)
            with suppress(Exception):  # the watchdog notes the silence
                self._beat()

    def _beat(self) -> None:
        if not self._site.shares_disk and keep_bounded(Path(self._log.name)):
            self._sent = 0
        progress = self.progress()
        with self._lock:
            entry = self._identity | {"url": self.url, "beat": next(self._beats), "progress": progress}
            output = b"" if self._site.shares_disk else os.pread(self._log.fileno(), 2**20, self._sent)
            self._site.at_home("report", self._role, self._index, json.dumps(entry), output)
            self._sent += len(output)
