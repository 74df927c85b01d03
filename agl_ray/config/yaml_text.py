"""Guards a config against two traps of YAML and OmegaConf: misread values, and expansion without bound."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from agl_ray.types import InputError

MAX_VALUES = 20_000
MAX_CHARACTERS = 2**24
_CODE = re.compile(r"[-+]?(0[\d_]+|\d[\d_]*(:\d+)+)")
_AMBIGUOUS = re.compile(r"(?i:yes|no|on|off)|[1-9]\d*\.\d*[1-9]0+")
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.values|deprecated):\s*)?(\.*)([\w.\[\]-]*)")
_TOO_LARGE = f"With its {{}} filled in, the config would grow by over {MAX_VALUES:,} values or 16 MiB. Repeat less."


def as_meant(text: str, key: str = "") -> str:
    """Puts quotes round the values that must stay text. `text` is the YAML of `key`, or of the whole config.

    YAML would read 007 as 7 and 1:30 as 90. They stay text, which a key that wants a number refuses. NO and 1.10 stay
    text in a command. In `agent_config` and `variables` no type says what they mean, so they are refused.
    """
    root = yaml.compose(text, Loader=yaml.SafeLoader)
    to_quote = set()
    for visits, (path, node) in enumerate(_nodes(root, key) if root else ()):
        if visits > len(text) + MAX_VALUES:
            raise InputError(_TOO_LARGE.format("aliases"))
        has_tag = text.startswith("!", node.start_mark.index)
        if not isinstance(node, yaml.ScalarNode) or node.style is not None or has_tag:
            continue
        section, is_ambiguous = path.partition(".")[0], _AMBIGUOUS.fullmatch(node.value)
        if is_ambiguous and section in ("agent_config", "variables"):
            read = yaml.safe_load(node.value)
            raise InputError(
                f"{path}: YAML would read {node.value} as {str(read).lower()}. "
                f"Write that if you mean it, or put {node.value} in quotes."
            )
        if _CODE.fullmatch(node.value) or (is_ambiguous and section in ("agent", "command")):
            to_quote.add((node.end_mark.index, node.value))
    for end, value in sorted(to_quote, reverse=True):
        text = f'{text[: end - len(value)]}"{value}"{text[end:]}'
    return text


def _nodes(node: yaml.Node, path: str) -> Iterator[tuple[str, yaml.Node]]:
    """Every node with its dotted key, once for each alias of it. A mapping's keys get an empty dotted key."""
    yield path, node
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _nodes(item, path)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield from _nodes(key, "")
            yield from _nodes(value, f"{path}.{key.value if isinstance(key, yaml.ScalarNode) else ''}".lstrip("."))


def refuse_runaway_references(tree: Any) -> None:
    """Refuses `${...}` references that loop or would copy too much. It counts them without resolving them."""
    values = characters = 0

    def visit(place: tuple[Any, ...], following: tuple[Any, ...]) -> None:
        nonlocal values, characters
        value = _at(tree, place)
        if following:
            values, characters = values + 1, characters + (len(value) if isinstance(value, str) else 0)
            if values > MAX_VALUES or characters > MAX_CHARACTERS:
                raise InputError(_TOO_LARGE.format("references"))
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                visit((*place, key), following)
        elif isinstance(value, str):
            if place in following:
                raise InputError(f"{'.'.join(map(str, place))}: its reference leads back to itself. Give it a value.")
            for dots, name in _REFERENCE.findall(value):
                start = place[: -len(dots)] if dots else ()
                if keys := re.findall(r"[\w-]+", name):
                    visit((*start, *keys), (*following, place))

    visit((), ())


def _at(tree: Any, place: tuple[Any, ...]) -> Any:
    """The value at the path `place`, or None if there is none."""
    for key in place:
        if isinstance(tree, list):
            tree = tree[int(key)] if str(key).isdecimal() and int(key) < len(tree) else None
        else:
            tree = tree.get(key) if isinstance(tree, dict) else None
    return tree
