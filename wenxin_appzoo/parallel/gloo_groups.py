"""Repairs to Paddle's Gloo groups: they meet apart, count messages by pair, and wait patiently."""

import ctypes
import os
import platform
import socket
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any

from paddle import Tensor
from paddle.base import core

from wenxin_appzoo.common.errors import RankEnded

_FIRST_PAIR = 1 << 20  # Both ranks must give their pair one number, which no other group has.
_COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "broadcast",
    "reduce",
    "barrier",
)


class _Meeting:
    """Gloo gives up on a rank that is 30 s late, which a slow step or a save can be. So a group's
    ranks first wait for each other here, for as long as the watchdog lets them.
    """

    def __init__(self, name: str, rank: int, size: int) -> None:
        self.name, self._hosting = name, rank == 0
        if self._hosting:
            with _listen() as listener:
                _publish(f"{name}/meeting", listener.getsockname()[1])
                self._lines = [listener.accept()[0] for _ in range(size - 1)]
        else:
            self._lines = [socket.create_connection(_address_of(f"{name}/meeting"))]
        for line in self._lines:
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def wait(self) -> None:
        try:
            for step in (self._hear, self._tell) if self._hosting else (self._tell, self._hear):
                step()
        except ConnectionError:
            raise RankEnded from None

    def _tell(self) -> None:
        for line in self._lines:
            line.sendall(b".")

    def _hear(self) -> None:
        if not all(line.recv(1) for line in self._lines):
            raise ConnectionError


def repair_groups() -> None:
    gloo, create = core.ProcessGroupGloo, core.ProcessGroupGloo.create
    meetings: dict[Any, _Meeting] = {}

    @cache
    def connect(name: str, rank: int, size: int, number: int) -> Any:
        meeting = _Meeting(name, rank, size)
        # Gloo's groups meet under the same keys, so in one store they read each other's addresses.
        group = _for_good(create(_for_good(_store(name, hosting=rank == 0)), rank, size, number))
        meetings[group] = meeting
        return group

    def patiently(operation: Callable[..., Any]) -> Callable[..., Any]:
        def run(group: Any, *arguments: Any, **options: Any) -> Any:
            meetings[group].wait()
            return operation(group, *arguments, **options)

        return run

    def between_two(transfer: Callable[..., Any]) -> Callable[..., Any]:
        # A group numbers its messages with one counter, which ranks with two peers run ahead.
        def run(group: Any, tensor: Tensor, peer: int, sync_op: bool = True) -> Any:
            own = group.rank()
            name = f"{meetings[group].name}/{min(own, peer)}-{max(own, peer)}"
            pair = connect(name, int(own > peer), 2, _FIRST_PAIR + zlib.crc32(name.encode()) // 4)
            return transfer(pair, tensor, int(peer > own), True)

        return run

    gloo.create = staticmethod(lambda _, rank, size, gid: connect(str(gid), rank, size, gid))
    if platform.libc_ver()[0] == "glibc":
        # Once Python has finished, leave with its status, before the static destructors run.
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
    for name in _COLLECTIVES:
        setattr(gloo, name, patiently(getattr(gloo, name)))
    gloo.send, gloo.recv = between_two(patiently(gloo.send)), between_two(patiently(gloo.recv))


def _store(name: str, hosting: bool) -> Any:
    if not hosting:
        return core.TCPStore(*_address_of(name), False, 0)
    with _listen() as probe:
        port = probe.getsockname()[1]
    store = core.TCPStore(_own_host(), port, True, 0)
    _publish(name, port)
    return store


def _for_good(value: Any) -> Any:
    """Never destroyed. Tearing Gloo down beside its running threads can crash a finished job."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _listen() -> socket.socket:
    return socket.create_server((_own_host(), 0), backlog=socket.SOMAXCONN)


def _own_host() -> str:
    return os.environ["PADDLE_CURRENT_ENDPOINT"].partition(":")[0]


def _publish(name: str, port: int) -> None:
    core.create_or_get_global_tcp_store().set(f"wenxin/{name}", f"{_own_host()}:{port}")


def _address_of(name: str) -> tuple[str, int]:
    published = core.create_or_get_global_tcp_store().get(f"wenxin/{name}")
    host, _, port = published.decode().partition(":")
    return host, int(port)
