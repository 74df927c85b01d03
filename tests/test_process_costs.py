"""What a process is spared as it starts, and at each rollout."""

import gc
import importlib
import ssl
import weakref

import certifi
import openai
import pytest

from agl_ray.runner.certificates import share_default_certificates
from agl_ray.utils.collector import collector_paused


@pytest.fixture
def sharing(monkeypatch):
    for library in ("httpx", "httpx2"):
        transports = importlib.import_module(f"{library}._transports.default")
        monkeypatch.setattr(transports, "create_ssl_context", transports.create_ssl_context)  # undone afterwards
    share_default_certificates()


def context_of(client):
    with client:
        return client._transport._pool._ssl_context


def test_openai_clients_share_a_context_that_verifies(sharing):
    first, second = (context_of(openai.OpenAI(api_key="unused")._client) for _ in range(2))
    assert first is second
    assert first.verify_mode == ssl.CERT_REQUIRED
    assert first.check_hostname


@pytest.mark.parametrize("library", ["httpx", "httpx2"])
def test_a_client_with_other_tls_settings_keeps_them(sharing, library, monkeypatch, tmp_path):
    client = importlib.import_module(library).Client
    usual, own = context_of(client()), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    assert context_of(client(verify=own)) is own
    assert context_of(client(verify=False)).verify_mode == ssl.CERT_NONE
    assert context_of(client()) is usual
    assert usual.verify_mode == ssl.CERT_REQUIRED

    end = "-----END CERTIFICATE-----\n"
    (only_one := tmp_path / "one.pem").write_text(certifi.contents().partition(end)[0] + end)
    monkeypatch.setenv("SSL_CERT_FILE", str(only_one))
    assert context_of(client()).cert_store_stats()["x509"] == 1


def test_garbage_made_during_a_pause_is_collected_after_it_even_if_it_failed():
    class Node:
        pass

    def fail():
        node = Node()
        node.itself = node
        alive.append(weakref.ref(node))
        with collector_paused():
            pass
        assert not gc.isenabled()  # the inner pause does not end the outer
        raise ImportError

    alive = []
    with pytest.raises(ImportError):
        collector_paused()(fail)()
    assert gc.isenabled()
    gc.collect()
    assert alive[0]() is None
