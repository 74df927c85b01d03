"""Output for a terminal: logging for the package and the user's own loggers, and text that is safe to print."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_PACKAGE = "agl_ray"
_FORMAT = "%(asctime)s %(levelname)s %(process)d %(name)s: %(message)s"
# Control characters but newline and tab, surrogates, and the marks that turn the direction of text round.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")


def setup_logging(
    level: int | str = "INFO",
    *,
    console: bool = True,
    color: bool | Mapping[str, Any] = True,
    propagate: bool = False,
    disable_existing_loggers: bool = False,
    capture_warnings: bool = False,
    submodule_levels: Mapping[str, int | str] | None = None,
    extra_handlers: Sequence[logging.Handler] | None = None,
    formatter: logging.Formatter | None = None,
    apply_to: Sequence[str] | None = None,
    files: str | Mapping[str, str] | None = None,
) -> None:
    """Sets up the package's logger and those in `apply_to`. `files` is one path, or a path for each logger's name."""
    names = (_PACKAGE, *(apply_to or ()))
    if disable_existing_loggers:
        _disable_loggers_outside(names)
    handlers = [_console_handler(color, formatter)] if console else []
    handlers += extra_handlers or ()
    if files and not isinstance(files, Mapping):
        handlers.append(_file_handler(files, formatter))
    for name in names:
        _configure(name, level, handlers, propagate)
    for name, own_level in (submodule_levels or {}).items():
        logging.getLogger(name).setLevel(_level(own_level))
    for name, path in files.items() if isinstance(files, Mapping) else ():
        logger, handler = logging.getLogger(name), _file_handler(path, formatter)
        if all(getattr(old, "baseFilename", None) != handler.baseFilename for old in logger.handlers):
            logger.addHandler(handler)
    if capture_warnings:
        logging.captureWarnings(True)


def setup_module_logging(
    level: int | str = "INFO",
    *,
    name: str = _PACKAGE,
    console: bool = True,
    color: bool | Mapping[str, Any] = True,
    propagate: bool = False,
    disable_existing_loggers: bool = False,
) -> logging.Logger:
    """Sets up the one logger called `name`, and returns it."""
    if disable_existing_loggers:
        _disable_loggers_outside((name,))
    return _configure(name, level, [_console_handler(color, None)] if console else [], propagate)


def configure_logger(level: int | str = logging.INFO, name: str = _PACKAGE) -> logging.Logger:
    return setup_module_logging(level, name=name)


def _disable_loggers_outside(prefixes: tuple[str, ...]) -> None:
    for name in list(logging.root.manager.loggerDict):
        logging.getLogger(name).disabled = not name.startswith(prefixes)


def _configure(name: str, level: int | str, handlers: list[logging.Handler], propagate: bool) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.setLevel(_level(level))
    logger.handlers, logger.propagate = list(handlers), propagate
    return logger


def _level(level: int | str) -> int | str:
    return level.upper() if isinstance(level, str) else level


def _console_handler(color: bool | Mapping[str, Any], formatter: logging.Formatter | None) -> logging.Handler:
    from rich.console import Console
    from rich.logging import RichHandler

    if color is not False and Console().is_terminal:
        handler: logging.Handler = RichHandler(**(color if isinstance(color, Mapping) else {}))
        handler.setFormatter(formatter)
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(formatter or logging.Formatter(_FORMAT, "%H:%M:%S"))
    return handler


def _file_handler(path: str, formatter: logging.Formatter | None) -> logging.FileHandler:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(formatter or logging.Formatter(_FORMAT))
    return handler


def printable(text: str) -> str:
    """Escapes control characters, since an error may quote a model or a task, which must not drive the terminal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
