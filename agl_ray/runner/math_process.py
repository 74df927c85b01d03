"""Runs the timed parts of math-verify on the main thread of a helper process.

A thread's own alarm cannot interrupt a single operation, and sympy computes an answer such as 10^{10^{10}} in one,
holding the GIL for hours. Only a real signal stops that.
"""

import functools
import io
import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, cast

logger = logging.getLogger(__name__)
_TIMED_MODULES = ("math_verify.parser", "math_verify.grader")  # each looks up its `timeout` decorator at every call
_START_S = 120
_GRACE_S = 10  # beyond the timeout, for code that a signal does not stop either


def move_math_verify_to_process() -> None:
    """Does nothing unless the agent has imported math-verify. The helper starts at the first call that needs it."""
    for name in _TIMED_MODULES:
        if hasattr(module := sys.modules.get(name), "timeout"):
            vars(module)["timeout"] = _timeout


def _timeout(timeout_seconds: int | None = 10) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Stands in for `math_verify.utils.timeout`."""
    original = sys.modules["math_verify.utils"].timeout(timeout_seconds)
    if timeout_seconds is None or timeout_seconds <= 0 or threading.current_thread() is threading.main_thread():
        return original

    def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            cloudpickle = import_module("cloudpickle")  # the function may be a closure
            request = _dumps((timeout_seconds, cloudpickle.dumps(function), arguments, options))
            result, error = _helper_of(os.getpid()).ask(request, timeout_seconds + _GRACE_S)
        except Exception as failure:  # math-verify would swallow it, and call the answer wrong
            logger.warning("math-verify runs in the agent's thread, since its helper process failed: %r", failure)
            return original(function)(*arguments, **options)
        if error:
            raise error
        return result

    return lambda function: functools.partial(call, function)


class _Helper:
    """The helper process, which takes one call at a time. Waiting for a turn does not count towards a timeout."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: bytes, limit_s: float) -> tuple[Any, BaseException | None]:
        """The result, or what was raised."""
        with self._turn:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                self._connection.send_bytes(request)
                if not self._connection.poll(limit_s):
                    raise sys.modules["math_verify.errors"].TimeoutException("Operation timed out!")
                return pickle.loads(self._connection.recv_bytes())
            except BaseException:
                self._end()  # or its answer would go to the next call
                raise

    def _start(self) -> None:
        self._end()
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of reach of Ctrl-C. It ends when the connection closes
            )
        if not self._connection.poll(_START_S):
            raise TimeoutError(f"It did not start within {_START_S} s.")
        self._connection.recv_bytes()

    def _end(self) -> None:
        if process := self._process:
            self._process = None
            self._connection.close()
            process.kill()
            process.wait()


_helpers: dict[int, _Helper] = {}


def _helper_of(pid: int) -> _Helper:  # by pid, since a fork must not share its parent's connection
    return _helpers.setdefault(pid, _Helper())


def serve(descriptor: int) -> None:
    """The helper's main function."""
    timeout = import_module("math_verify.utils").timeout
    connection = Connection(descriptor)
    try:
        connection.send_bytes(b"ready")
        while True:
            seconds, pickled, arguments, options = pickle.loads(connection.recv_bytes())
            function = timeout(seconds)(pickle.loads(pickled))
            try:
                outcome: tuple[Any, BaseException | None] = function(*arguments, **options), None
            except BaseException as error:  # math-verify's timeout is no Exception
                outcome = None, error
            connection.send_bytes(_dumps(outcome))
    except (EOFError, ConnectionError):  # the worker has ended
        return


def _dumps(value: Any) -> bytes:
    _ExpressionPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class _ExpressionPickler(pickle.Pickler):
    """Copies sympy's expressions as they are. Its own pickling evaluates them, which changes them and may not end."""

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, sys.modules["sympy"].Basic) and value.args):
            return NotImplemented
        attributes, slots = cast(tuple[Any, Any], object.__getstate__(value))
        state = (attributes or {}) | slots
        del state["_mhash"], state["_assumptions"]  # caches, and a hash holds for one process only
        return _rebuild, (type(value), state)


def _rebuild(kind: type, state: dict[str, Any]) -> Any:
    expression = sys.modules["sympy"].Basic.__new__(kind)
    for name, value in state.items():
        setattr(expression, name, value)
    return expression
