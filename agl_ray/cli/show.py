"""Episodes, findings and a run's status as text."""

import textwrap
from collections.abc import Sequence
from typing import Any

from agl_ray.runs.findings import Finding
from agl_ray.types.calls import Message
from agl_ray.utils import access

_ENDINGS = {"failed": "by its own doing", "lost": "not by the model's doing"}


def describe_episode(episode: dict[str, Any], about: str, same_start: Sequence[Message] = ()) -> str:
    """`episode` is what `as_episode` gives. Its first messages are left out if they are `same_start`."""
    reward = (
        _ENDINGS.get(episode["ending"], "no reward") if episode["reward"] is None else f"reward {episode['reward']:g}"
    )
    state = "lost" if episode["ending"] == "lost" and episode["status"] == "failed" else episode["status"]
    tries = f"{len(episode['attempts'])} attempts" if episode["attempts"][1:] else None
    lines = [", ".join(filter(None, [f"{episode['rollout_id']}: {state}", reward, about, tries]))]
    for place, call in enumerate(episode["calls"]):
        if not call["continues"]:
            lines.append(f"  (again from message {call['kept']})" if call["kept"] else "  (a new conversation)")
        if place or call["messages"] != same_start:
            lines += [_message(message, message["role"]) for message in call["messages"]]
        lines.append(_message(call["answer"], f"assistant [{_facts(call)}]"))
    if episode["error"]:
        lines.append(_labelled("error", episode["error"]))
    return "\n".join(lines)


def describe_advantage(advantages: list[float] | None) -> str:
    if advantages is None:
        return "not trained on"
    return "advantage " + (" ".join(f"{each:+.2f}" for each in advantages) or "from the critic")


def _facts(call: dict[str, Any]) -> str:
    if "ids" not in call:
        return "another model"
    facts = [f"{len(call['ids'])} tokens", "cut" * (call["finish_reason"] == "length"), "forked" * call["forked"]]
    facts += ["excluded" * (not call["trained"]), *(f"{name} {value:g}" for name, value in call["parts"].items())]
    return ", ".join(filter(None, facts))


def _message(message: Message, label: str) -> str:
    thought = message.get("reasoning_content")
    tools = ["calls {name}({arguments})".format(**call["function"]) for call in message.get("tool_calls") or ()]
    parts = [thought and f"(thinks) {thought}", message.get("content"), *tools]
    return _labelled(label, "\n".join(map(str, filter(None, parts))))


def _labelled(label: str, text: str) -> str:
    return f"  {label}: {textwrap.indent(text, '      ').lstrip(' ')}"


def describe_findings(findings: Sequence[Finding], how_to_look: str = "") -> str:
    def described(finding: Finding) -> str:
        look = finding.rollout_id and f"Look at: {how_to_look}{finding.rollout_id}"
        lines = finding.evidence, finding.error and textwrap.indent(finding.error, "| "), finding.cure, look
        return f"{finding.code}\n" + textwrap.indent("\n".join(filter(None, lines)), "  ")

    return "\n\n".join(map(described, findings)) or "No findings."


def describe_status(status: dict[str, Any]) -> str:
    if status["dashboard_url"]:
        status = status | {"dashboard_url": access.link(status["dashboard_url"], status.get("token"))}
    lines = [f"{key:<14} {value}" for key, value in status.items() if key != "processes" and value is not None]
    return "\n".join(lines + ["{role:<14} pid {pid} on {node}".format(**process) for process in status["processes"]])
