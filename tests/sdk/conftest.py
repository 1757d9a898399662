import pytest

from reslice._runtimes.multicontroller.peers.server import PeerServer


@pytest.fixture
def serve():
    """Starts an agent's server on loopback, with the snapshot slots given."""
    servers = []

    def start(*slots):
        servers.append(PeerServer("127.0.0.1", slots, lambda: "secret"))
        return servers[-1]

    yield start
    for server in servers:
        server.close()
