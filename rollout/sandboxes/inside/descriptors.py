"""Passing one open file, or none, over a Unix socket."""

import _socket as socket
import struct

DESCRIPTOR = struct.Struct("i")


def send(channel: socket.socket, descriptor: int | None) -> None:
    attached = [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, DESCRIPTOR.pack(descriptor))]
    channel.sendmsg([b"."], attached)


def receive(channel: socket.socket) -> int | None:
    """Raises EOFError if the other end has closed."""
    marker, attached, *_ = channel.recvmsg(1, socket.CMSG_LEN(DESCRIPTOR.size))
    if not marker:
        raise EOFError
    return DESCRIPTOR.unpack(attached[0][2])[0] if attached else None
