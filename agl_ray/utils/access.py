"""Who may use a server: with `AGL_TOKEN` set, whoever shows it; without, the programs of this machine."""

import hmac
import ipaddress
import os
import re
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from agl_ray.types import InputError

VARIABLE = "AGL_TOKEN"
MAKE_ONE = f"Set one on the server and its clients: export {VARIABLE}=$(openssl rand -hex 24)"
_LOCAL_NAMES = ("localhost", "host.docker.internal")
LOOPBACK = "127.0.0.1"


class Refusal(Exception):
    """A request that is answered with `status` and this message. `code` names the reason, for a program to read."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def token() -> str | None:
    value = os.environ.get(VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", value):
        raise InputError(f"{VARIABLE}: it goes in a header, so use only ASCII without spaces. {MAKE_ONE}")
    return value or None


def adopt(token: str | None) -> None:
    """Sets the token in an actor, which does not inherit the driver's environment on an existing cluster."""
    os.environ[VARIABLE] = token or ""


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def link(url: str, token: str | None) -> str:
    """A link to a dashboard. The page removes the token from its address."""
    return f"{url}/?token={token}" if token else url


def attempt_key(token: str, rollout_id: str, attempt_id: str) -> str:
    """What an agent gets in place of the token. It is good for model calls of that one attempt."""
    return hmac.new(token.encode(), f"{rollout_id}/{attempt_id}".encode(), "sha256").hexdigest()[:32]


def keyed_url(url: str, rollout_id: str, attempt_id: str) -> str:
    """An attempt's endpoint with its key in it, since agents often send a dummy one."""
    secret, attempt = token(), f"/rollout/{rollout_id}/attempt/{attempt_id}"
    return url.replace(attempt, f"/key/{attempt_key(secret, rollout_id, attempt_id)}{attempt}") if secret else url


def shown_keys(headers: Mapping[str, str]) -> list[str]:
    """The keys that a request sends, in OpenAI's header or in Anthropic's."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return list(filter(None, [key.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key")]))


def check(
    headers: Mapping[str, str],
    token: str | None,
    *,
    origins: Sequence[str] = (),
    attempt: tuple[str, str] | None = None,
    key_in_url: str | None = None,
) -> None:
    refuse_web_pages(headers, token, origins)
    if token is None:
        return
    good = [token, *([attempt_key(token, *attempt)] if attempt else [])]
    shown = [*shown_keys(headers), key_in_url or ""]
    if not any(hmac.compare_digest(key.encode(errors="replace"), each.encode()) for key in shown for each in good):
        raise Refusal(
            401,
            f"The key is missing or wrong. Set {VARIABLE} as on the server, or send it as a bearer token. "
            "`agl status RUN` shows a run's own.",
        )


def refuse_web_pages(headers: Mapping[str, str], token: str | None, origins: Sequence[str] = ()) -> None:
    # A browser sends some requests of a foreign page without asking first.
    if (origin := headers.get("origin")) is not None and not {origin, "*"} & set(origins):
        raise Refusal(403, "Origin: this server does not answer that web page.")
    # A page whose own name has been pointed at this machine sends no Origin with a GET.
    if token is None and not _is_local_or_ip(headers.get("host", "localhost")):
        raise Refusal(403, f"Host: without a token, this server answers only to localhost or an address. {MAKE_ONE}")


def _is_local_or_ip(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name in _LOCAL_NAMES or bool(ipaddress.ip_address(name))
    return False


def leave_run_token(url: str, token_file: Path) -> None:
    """Lets the user's own clients find a run's token from its store's URL alone, by a link named after the port.

    That token lies in the run folder, and keeps the machine's other users out of the store and the dashboard.
    """
    with suppress(OSError):  # clients then need AGL_TOKEN, and are told so
        _folder().mkdir(mode=0o700, exist_ok=True)
    if not _is_private():
        return
    for link in _folder().iterdir():
        if link.name == str(urlsplit(url).port) or not link.exists() or link.resolve() == token_file.resolve():
            link.unlink(missing_ok=True)
    (_folder() / str(urlsplit(url).port)).symlink_to(token_file)


def find_run_token(url: str) -> str | None:
    """The token of this user's run whose store is at `url`."""
    parts = urlsplit(url)
    with suppress(OSError):
        if parts.hostname in (LOOPBACK, "localhost") and _is_private():
            return (_folder() / str(parts.port)).read_text()
    return None


def _folder() -> Path:
    # Neither HOME nor TMPDIR, which differ between a shell, a notebook and a Ray job.
    return Path(f"/tmp/agl-ray-{os.getuid()}")


def _is_private() -> bool:
    """Whether only this user can use the folder. Another user could have made it first."""
    with suppress(OSError):
        found = _folder().lstat()
        return found.st_uid == os.getuid() and found.st_mode == stat.S_IFDIR | 0o700
    return False
