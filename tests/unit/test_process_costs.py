"""What a process is spared as it starts, and at each rollout."""

import gc
import importlib
import ssl
import subprocess
import sys
from operator import attrgetter

import certifi
import openai
import pytest

from agl_ray.runner.network import share_default_certificates
from agl_ray.utils.imports import collector_paused
from tests.support.rendering import rendered
from tests.support.runs import ROOT, succeeds


@pytest.fixture
def sharing(monkeypatch):
    for library in ("httpx", "httpx2"):
        for name in ("HTTPTransport", "AsyncHTTPTransport"):
            transport = getattr(importlib.import_module(library), name)
            monkeypatch.setattr(transport, "__init__", transport.__init__)  # so that it is put back afterwards
    share_default_certificates()


def context_of(client):
    with client:
        return client._transport._pool._ssl_context


def test_openai_clients_share_a_context_that_verifies(sharing):
    first, second = (context_of(openai.OpenAI(api_key="unused")._client) for _ in range(2))
    assert first is second is openai.AsyncOpenAI(api_key="unused")._client._transport._pool._ssl_context
    assert first.verify_mode == ssl.CERT_REQUIRED
    assert first.check_hostname


@pytest.mark.parametrize("library", ["httpx", "httpx2"])
def test_a_client_with_other_tls_settings_keeps_them(sharing, library, monkeypatch, tmp_path):
    client, transport = attrgetter("Client", "HTTPTransport")(importlib.import_module(library))
    usual, own = context_of(client()), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    assert context_of(client(verify=own)) is own
    assert context_of(client(verify=False)).verify_mode == ssl.CERT_NONE
    assert context_of(client(transport=transport(http2=True))) is not usual
    assert context_of(client()) is usual
    assert usual.verify_mode == ssl.CERT_REQUIRED

    end = "-----END CERTIFICATE-----\n"
    (only_one := tmp_path / "one.pem").write_text(certifi.contents().partition(end)[0] + end)
    monkeypatch.setenv("SSL_CERT_FILE", str(only_one))
    assert context_of(client()).cert_store_stats()["x509"] == 1


def test_the_collector_is_back_after_the_outermost_pause_even_if_that_failed():
    @collector_paused()
    def fail():
        with collector_paused():
            pass
        raise ImportError(f"enabled: {gc.isenabled()}")

    with pytest.raises(ImportError, match="enabled: False"):
        fail()
    assert gc.isenabled()


def test_what_the_program_froze_stays_frozen():
    gc.freeze()
    try:
        with collector_paused():
            pass
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()


SAME_CODEC = """
import sys
from pathlib import Path
from agl_ray.model.without_torch import import_tokenizers_only

import_tokenizers_only()
from tests.support.rendering import rendered

print([rendered(Path(folder)) for folder in sys.argv[1:]], "torch" in sys.modules)
"""
REFUSED = """
import sys
from pathlib import Path
from agl_ray.model.without_torch import context_length
from agl_ray.types import InputError

print(context_length(Path(sys.argv[1]), None))
try:
    context_length(Path(sys.argv[1]), 10**6)
except InputError as error:
    print(error)
print({"torch", "transformers"} & sys.modules.keys())
"""


def output_of(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    return (succeeds(result) + result.stderr).splitlines()


def test_a_codec_without_torch_renders_and_tokenises_the_same(smol, tiny, shaped):
    folders = smol, tiny("capped"), tiny("convolution"), shaped("qwen3"), shaped("llama3_1")
    assert output_of(SAME_CODEC, *folders) == [f"{list(map(rendered, folders))} False"]


def test_a_model_is_checked_without_importing_transformers_here(tiny):
    length, refusal, imported = output_of(REFUSED, tiny())
    assert (length, imported) == ("512", "set()")
    assert refusal.startswith("sampler.max_context: 1000000 is over the 512 tokens")
