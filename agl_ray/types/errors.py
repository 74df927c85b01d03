"""The package's own errors. Their messages are written to be shown without a traceback."""


class InputError(ValueError):
    """A config, data set, agent or model that cannot be used. `agl` exits with 2."""


class RunError(RuntimeError):
    """A run that started and cannot go on. `agl` exits with 1."""


class UnknownIdError(ValueError):
    """An id that the store does not have."""


class ToolUnavailableError(Exception):
    """An agent raises this when a tool or service that it needs is down, through no fault of the model.

    The attempt is then not trained on, and the rollout is tried again.
    """


class RewardError(ValueError, TypeError):
    """A reward that is missing or cannot be used. That is a fault in the reward's code, and not the model's."""


class StoreUnavailableError(ConnectionError):
    """A store that does not answer."""
