"""Serve byte ranges of local files on loopback, with the latency and the bandwidth of a distant server.

It needs Linux, whose kernel limits the rate of each socket.
"""

import asyncio
import socket
from collections import Counter
from contextlib import closing, contextmanager, suppress
from email import message_from_bytes
from threading import Thread

ROUND_TRIP_SECONDS = 0.08
BYTES_PER_SECOND = 20_000_000  # For each connection.
_HANDSHAKE_TRIPS = 2  # One for TCP, and one for TLS 1.3.
_SO_MAX_PACING_RATE = 47  # Linux's number for this socket option.


@contextmanager
def serving_slowly(paths):
    """Yield a URL for each file, and a running count of the connections, requests and bytes."""
    files = {path.name: path for path in paths}
    traffic = Counter()
    with asyncio.Runner() as runner, socket.create_server(("127.0.0.1", 0)) as listener:
        stop = asyncio.Event()
        thread = Thread(target=runner.run, args=[_serve(listener, files, traffic, stop)])
        loop = runner.get_loop()
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield [f"http://127.0.0.1:{port}/{name}" for name in files], traffic
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


async def _serve(listener, files, traffic, stop):
    async def handle_connection(reader, writer):
        traffic["connections"] += 1
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, BYTES_PER_SECOND)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with closing(writer), suppress(ConnectionError, EOFError, asyncio.CancelledError):
            await asyncio.sleep(_HANDSHAKE_TRIPS * ROUND_TRIP_SECONDS)
            while True:
                name, first, last = _parse(await reader.readuntil(b"\r\n\r\n"))
                traffic.update(requests=1, bytes=last + 1 - first)
                await asyncio.sleep(ROUND_TRIP_SECONDS)
                await _answer(writer, files[name], first, last)

    async with await asyncio.start_server(handle_connection, sock=listener, backlog=socket.SOMAXCONN):
        await stop.wait()


def _parse(request):
    """Return the name of the file that a request asks for, and the first and the last byte of its range."""
    line, headers = request.split(b"\r\n", 1)
    first, last = message_from_bytes(headers)["Range"].removeprefix("bytes=").split("-")
    return line.split()[1].decode().lstrip("/"), int(first), int(last)


async def _answer(writer, path, first, last):
    stat = path.stat()
    length = last + 1 - first
    writer.write(
        f'HTTP/1.1 206 Partial Content\r\nETag: "{stat.st_mtime_ns}"\r\nContent-Length: {length}\r\n'
        f"Content-Range: bytes {first}-{last}/{stat.st_size}\r\n\r\n".encode()
    )
    await writer.drain()
    with path.open("rb") as file:
        await asyncio.get_running_loop().sendfile(writer.transport, file, first, length)
