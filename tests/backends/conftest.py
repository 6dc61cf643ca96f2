import os
import socket

import pytest

from tapp_dspy.backends.remote import router
from tests.backends.fakes import FakeServer


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty project directory and user config directory, no API keys, and a short backoff."""
    for name in os.environ:
        if name.endswith(("_API_KEY", "_API_BASE", "_BASE_URL")) or name.startswith("TAPP_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(router, "INITIAL_BACKOFF_SECONDS", 0.002)
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def user_config(tmp_path):
    (tmp_path / "config" / "tapp").mkdir(parents=True)
    return tmp_path / "config" / "tapp" / "tapp.toml"


@pytest.fixture
def block_network(monkeypatch):
    """Fail the test on any DNS lookup of a host other than 127.0.0.1."""
    blocked_hosts, getaddrinfo = [], socket.getaddrinfo

    def resolve_host(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            blocked_hosts.append(host)
            raise socket.gaierror("blocked by the test")
        return getaddrinfo(host, *arguments, **options)

    for name in os.environ:
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    yield
    assert not blocked_hosts


@pytest.fixture
def start_server(block_network):
    servers = []

    def start(*replies, **options):
        servers.append(FakeServer(*replies, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
