"""A teacher behind OpenAI's completions API. It is sent token ids, and echoes them with their logprobs."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np

from agl_ray.config.secrets import concealed
from agl_ray.training.rl.samples import Floats
from agl_ray.types import RunError
from agl_ray.types.calls import Ids
from agl_ray.utils import access

_PAUSES_S = (1, 4, 15)  # before each further try
_TIMEOUT = httpx.Timeout(600, connect=10)


@dataclass(frozen=True)
class TeacherEndpoint:
    """Calling it gives the logprob of each token but the first."""

    api_base: str
    model: str
    key: str | None = field(repr=False)

    def __call__(self, ids: Ids) -> Floats:
        return self.echo(ids, _PAUSES_S)[1]

    def echo(self, ids: Ids, pauses_s: tuple[float, ...] = ()) -> tuple[str, Floats]:
        """The text that the server makes of the ids, followed by one token of its own, and their logprobs."""
        body = {"model": self.model, "prompt": ids.tolist(), "max_tokens": 1, "echo": True, "logprobs": 1}
        answer = self._post(body | {"temperature": 0}, pauses_s)
        try:
            (choice,) = answer.json()["choices"]
            logprobs = np.asarray_chkfinite(choice["logprobs"]["token_logprobs"][1 : len(ids)], np.float32)
            if len(logprobs) == len(ids) - 1:
                return str(choice["text"]), logprobs
        except (ValueError, LookupError, TypeError):
            pass
        raise RunError("teacher.api_base: the server gave no logprob for each token of the prompt. vLLM's does.")

    def longest_prompt(self) -> int | None:
        """None if the server does not say, as vLLM does. It needs room for one token of its own."""
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            listed = httpx.get(f"{self.api_base.rstrip('/')}/models", headers=access.bearer(self.key), timeout=30)
            return int({each["id"]: each for each in listed.json()["data"]}[self.model]["max_model_len"]) - 1
        return None

    def _post(self, body: dict[str, Any], pauses_s: tuple[float, ...]) -> httpx.Response:
        url = f"{self.api_base.rstrip('/')}/completions"
        for pause in (*pauses_s, None):
            try:
                response = httpx.post(url, json=body, headers=access.bearer(self.key), timeout=_TIMEOUT)
                if response.is_success:
                    return response
                problem = f"status {response.status_code}: {response.text[:300]}"
                if response.is_client_error and response.status_code != 429:
                    break
            except httpx.TransportError as error:
                problem = repr(error)
            time.sleep(pause or 0)
        raise RunError(f"teacher.api_base: the teacher did not score the tokens ({concealed(problem)}).")
