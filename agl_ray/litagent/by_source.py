"""The agents of a run whose sources have agents of their own."""

from collections.abc import Callable, Mapping
from typing import Any

from agl_ray.litagent.agent import LitAgent


class AgentsBySource(LitAgent[Any]):
    """It runs nothing itself: a runner gives each rollout to the agent of its source."""

    def __init__(self, agents: Mapping[str | None, Any]) -> None:
        """The agent under None serves the sources that have none."""
        self.agents = dict(agents)

    def mapped(self, change: Callable[[Any], Any]) -> "AgentsBySource":
        return AgentsBySource({name: change(agent) for name, agent in self.agents.items()})

    def set_runner(self, runner: Any) -> None:
        for agent in self.agents.values():
            agent.set_runner(runner)


def agent_for(agent: Any, source: str | None) -> Any:
    """The agent that runs the tasks of `source`. Where there is none, the rollout fails."""
    return agent.agents.get(source, agent.agents.get(None, agent)) if isinstance(agent, AgentsBySource) else agent


def each_agent(agent: Any) -> list[Any]:
    agents = agent.agents.values() if isinstance(agent, AgentsBySource) else [agent]
    return [each for each in agents if each is not None]
