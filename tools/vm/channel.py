"""Writing to a guest, which may have died."""

import socket


def send(channel: socket.socket, data: bytes) -> bool:
    """Whether the guest took it. SIGPIPE would end a command before it could say what happened."""
    try:
        channel.sendall(data, socket.MSG_NOSIGNAL)
    except ConnectionError:
        return False
    return True
