"""Names that the launchers of Agent Lightning's environment recipes use."""

__all__ = ["EnvAgentLightningTrainer", "EnvAgentModeDaemon"]


class EnvAgentLightningTrainer:
    """A marker that `VERL` accepts as `trainer_cls`."""


class EnvAgentModeDaemon:
    """A marker that `VERL` accepts as `daemon_cls`."""
