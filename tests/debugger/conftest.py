import pytest

from debugger.dap_client import Client, Program


@pytest.fixture
def connect():
    """Starts adapters, and hangs up on them after the test."""
    clients = []

    def start(*args, **options):
        clients.append(Client(*args, **options))
        return clients[-1]

    yield start
    for client in reversed(clients):
        client.close()


@pytest.fixture
def client(connect):
    return connect()


@pytest.fixture
def write(tmp_path):
    return lambda source, **options: Program(tmp_path / "train.py", source, **options)
