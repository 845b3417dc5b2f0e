"""A TCP proxy on loopback that injects link failures."""

import socket
import threading
from contextlib import suppress

from pqd_lab.testing.service_processes import LOOPBACK


class TcpProxy:
    def __init__(self, target_port: int) -> None:
        self._target_port, self._is_disconnected = target_port, False
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        self._connections: set[socket.socket] = set()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def disconnect(self, silently: bool = False) -> None:
        """Drop all traffic and new connections. With `silently`, open ones stay up until `reconnect`."""
        self._is_disconnected = True
        for connection in () if silently else list(self._connections):
            _shutdown_socket(connection)

    def reconnect(self) -> None:
        self.disconnect()
        self._is_disconnected = False

    def close(self) -> None:
        self.disconnect()
        _shutdown_socket(self._listener)
        self._listener.close()

    def _accept_connections(self) -> None:
        with suppress(OSError):  # `close` closed the listener.
            while True:
                downstream, _ = self._listener.accept()
                threading.Thread(target=self._serve_connection, args=(downstream,), daemon=True).start()

    def _serve_connection(self, downstream: socket.socket) -> None:
        with (
            downstream,
            suppress(OSError),
            socket.create_connection((LOOPBACK, self._target_port)) as upstream,
        ):
            self._connections.add(downstream)
            if not self._is_disconnected:
                threading.Thread(target=self._forward_bytes, args=(upstream, downstream), daemon=True).start()
                self._forward_bytes(downstream, upstream)
            self._connections.discard(downstream)

    def _forward_bytes(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while content := source.recv(1 << 16):
                if not self._is_disconnected:
                    sink.sendall(content)
        _shutdown_socket(sink)


def _shutdown_socket(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
