"""Which of a machine's addresses the job uses."""

import socket

import psutil

from reslice_operator.control.backend import BackendError


def interface_address(name: str) -> str:
    found = {
        interface: address.address
        for interface, addresses in psutil.net_if_addrs().items()
        for address in reversed(addresses)
        if address.family == socket.AF_INET
    }
    if name not in found:
        raise BackendError(
            f"{socket.gethostname()} has no IPv4 interface {name}; --interface can be {', '.join(found)}"
        )
    return found[name]


def address_toward(host: str) -> str:
    """Connecting a datagram socket chooses a route, and sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))
        except OSError as error:
            raise BackendError(f"there is no route to {host} ({error}); choose a network with --interface") from error
        return str(probe.getsockname()[0])
