"""Walks an SDK's request type, and makes a request for each field and each kind of object in it."""

import collections.abc
import functools
import types
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

_PLAIN = {str: "word", int: 2, float: 0.5, bool: True}


class Walker:
    """A field is named `owner.field`, and a kind of object `field[kind]`.

    An object's kind is its `type` or `role`. An owner without either has the name of the field that holds it, and the
    request itself has no name. `values` has the value of each field for which a made-up one will not do.
    """

    def __init__(self, values, goes_into):
        self._values, self._goes_into = values, goes_into

    def requests(self, request_type):
        """Pairs of a name and a request that uses it. A name comes once for each place in which it can be used."""
        return self._fields(request_type, "")

    def _fields(self, kind, owner):
        least = self._least(kind, owner)
        for field, hint in _hints(kind).items():
            if field == _tag_field(kind):
                continue
            name = _name(owner, field)
            yield name, least | {field: self._value(hint, owner, field)}
            if self._goes_into(name):
                yield from ((inner, least | {field: value}) for inner, value in self._inside(hint, field))

    def _inside(self, hint, field):
        for option in _options(hint):
            if is_typeddict(option):
                for tag in _tags(option):
                    yield f"{field}[{tag}]", self._least(option, tag)
                    if self._goes_into(f"{field}[{tag}]"):
                        yield from self._fields(option, tag)
                if not _tags(option):
                    yield from self._fields(option, field)
            elif _is_list(option):
                yield from ((name, [value]) for name, value in self._inside(get_args(option)[0], field))

    def _least(self, kind, owner):
        """An object with only its kind and its required fields."""
        hints = _hints(kind)
        required = [
            field
            for field, hint in hints.items()
            if get_origin(hint) is Required or f"{owner}.{field}!" in self._values
        ]
        least = {field: self._value(hints[field], owner, field) for field in required}
        return least | ({_tag_field(kind): owner} if owner in _tags(kind) else {})

    def _value(self, hint, owner, field):
        for key in (_name(owner, field), f"{owner}.{field}!"):
            if key in self._values:
                return self._values[key]
        option = _options(hint)[0]
        if is_typeddict(option):
            return self._least(option, next(iter(_tags(option)), field))
        if _is_list(option):
            return [self._value(get_args(option)[0], owner, field)]
        return get_args(option)[0] if get_origin(option) is Literal else _PLAIN.get(option, {})


def _name(owner, field):
    return f"{owner}.{field}" if owner else field


@functools.cache
def _hints(kind):
    return get_type_hints(kind, include_extras=True)


def _options(hint):
    """The members of a union, without None."""
    if get_origin(hint) in (Required, NotRequired, Annotated):
        return _options(get_args(hint)[0])
    if get_origin(hint) in (Union, types.UnionType):
        return [option for member in get_args(hint) for option in _options(member)]
    return [] if hint is type(None) else [hint]


def _is_list(hint):
    origin = get_origin(hint)
    is_sdk_list = getattr(origin, "__name__", "") == "SequenceNotStr"
    return is_sdk_list or origin in (list, collections.abc.Iterable, collections.abc.Sequence)


def _tag_field(kind):
    return "type" if "type" in _hints(kind) else "role"


def _tags(kind):
    options = _options(_hints(kind).get(_tag_field(kind), type(None)))
    return [tag for option in options if get_origin(option) is Literal for tag in get_args(option)]
