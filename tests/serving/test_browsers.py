"""The headers are those that browsers send. Every request goes to the test's own server on loopback."""

import asyncio

import pytest
from aiohttp.test_utils import TestClient, TestServer

from forerec.cli import main
from forerec.serving.app import Service
from tests.serving.support import INFER


@pytest.fixture
def status(monkeypatch):
    """A server with no model yet, which gives 503 for a request that it admits."""
    settings = []
    monkeypatch.delenv("FOREREC_TOKEN", raising=False)
    monkeypatch.setattr("forerec.serving.server.run", lambda given, _: settings.append(given))
    assert main(["serve", "exports/ranker"]) == 0

    async def ask(method, headers, **options):
        async with TestClient(TestServer(Service(*settings, **options).application())) as client:
            path = INFER if method == "POST" else "/v2/models/ranker"
            return (await client.request(method, path, headers=headers)).status

    return lambda *args, **options: asyncio.run(ask(*args, **options))


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("POST", {"Origin": "https://page.test", "Content-Type": "text/plain"}),
        ("POST", {"Origin": "null"}),
        ("POST", {"Origin": "http://localhost:3000"}),
        ("POST", {"Origin": "http://page.test:8000", "Host": "page.test:8000"}),
        ("GET", {"Host": "page.test:8000"}),
        ("GET", {"Host": "localhost.page.test"}),
        ("GET", {"Host": "127.0.0.1.page.test"}),
        ("GET", {"Sec-Fetch-Site": "cross-site"}),
    ],
)
def test_a_web_page_is_refused(status, method, headers):
    assert status(method, headers) == 403


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST.", "127.0.0.1:9000", "[::1]:8000"])
def test_clients_and_the_address_bar_are_admitted(status, host):
    assert status("POST", {"Host": host}) == status("GET", {"Host": host, "Sec-Fetch-Site": "none"}) == 503


def test_beyond_loopback_any_name_is_admitted_but_no_page(status):
    assert status("POST", {"Host": "ranker.svc"}, on_loopback=False) == 503
    assert status("POST", {"Host": "page.test", "Origin": "http://page.test"}, on_loopback=False) == 403
