"""Errors whose messages are written to be shown without a traceback."""


class InputError(ValueError):
    """A config, data set, agent or model that cannot be used. `agl` exits with 2."""


class RunError(RuntimeError):
    """A run that started and cannot go on. `agl` exits with 1."""


class UnknownIdError(ValueError):
    """An id that the store does not have."""
