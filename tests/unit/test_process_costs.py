"""What a process is spared as it starts, and at each rollout."""

import gc
import importlib
import ssl
from operator import attrgetter

import certifi
import openai
import pytest

from agl_ray.runner.network import share_default_certificates
from agl_ray.utils.imports import collector_paused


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
