"""Several ranks as threads of this process. They meet at a real rendezvous, in memory or behind a real server."""

from concurrent.futures import Future, ThreadPoolExecutor

from reslice._host.peers.connection import PeerError
from reslice._host.peers.rendezvous import Rendezvous, RendezvousClient
from reslice.protocol import Address, Directive


class InMemoryLeader:
    def __init__(self, rendezvous):
        self._rendezvous = rendezvous

    def call(self, request):
        answer = Future()
        self._rendezvous.serve(type(request).model_validate_json(request.model_dump_json()), answer.set_result)
        if answer.result() is None:
            raise PeerError(self._rendezvous.refusal(request.epoch))
        return answer.result()


class Ranks:
    def __init__(self, server=None):
        self._server, self._threads = server, ThreadPoolExecutor(64)
        self.rendezvous = server.rendezvous if server else Rendezvous()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.rendezvous.advance(10**6)  # That releases whoever still waits.
        self._threads.shutdown()

    def client(self, rank, count, epoch=1):
        leader = self._server.address if self._server else Address(host="memory", port=1)
        directive = Directive(epoch=epoch, secret="secret", leader=leader, rank=rank, slices=tuple(range(count)))
        client = RendezvousClient(directive)
        if not self._server:
            client._leader = InMemoryLeader(self.rendezvous)
        return client

    def start(self, count, function):
        """Calls the function with each rank's client, and returns the futures."""
        return [self._threads.submit(lambda rank: function(self.client(rank, count)), rank) for rank in range(count)]

    def run(self, count, function):
        return [future.result(60) for future in self.start(count, function)]
