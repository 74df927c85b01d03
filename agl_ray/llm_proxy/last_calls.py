"""Remembers each open attempt's last call, so that the next one need not read its history back from the store."""

from collections import OrderedDict

from agl_ray.types.calls import CallRecord

AttemptKey = tuple[str, str]
_MOST_TOKENS = 2**26  # about 600 MB, with their text


class LastCalls:
    """The proxy is not told when an attempt ends, so it forgets those that have been silent the longest."""

    def __init__(self, most_attempts: int) -> None:
        self._most_attempts, self._tokens = most_attempts, 0
        self._records: OrderedDict[AttemptKey, CallRecord] = OrderedDict()

    def get(self, attempt: AttemptKey) -> CallRecord | None:
        return self._records.get(attempt)

    def put(self, attempt: AttemptKey, record: CallRecord) -> None:
        if attempt in self._records:
            self._forget(attempt)
        self._records[attempt] = record
        self._tokens += len(record.call.prompt_ids)
        while len(self._records) > self._most_attempts or self._tokens > _MOST_TOKENS:
            self._forget(next(iter(self._records)))

    def _forget(self, attempt: AttemptKey) -> None:
        self._tokens -= len(self._records.pop(attempt).call.prompt_ids)
