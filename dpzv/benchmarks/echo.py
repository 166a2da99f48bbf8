"""A bare gRPC stream between two processes, as the limit for exchanges per second."""

import queue
import select
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from dpzv.errors import RunError

_SECONDS = 120


def bare_exchanges_per_second(up: int, down: int, count: int) -> float:
    """Requests of `up` bytes, each awaited and answered with `down` bytes."""
    command = [sys.executable, "-m", __name__, str(down)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            if not select.select([server.stdout], [], [], _SECONDS)[0]:
                raise RunError("the echo server did not start")
            address = f"127.0.0.1:{int(server.stdout.readline())}"
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
                call = channel.stream_stream("/Echo/Echo")(iter(outbox.get, None), _SECONDS)
                moments = []
                for _ in range(count + 1):  # the first one opens the connection
                    outbox.put(bytes(up))
                    next(call)
                    moments.append(time.perf_counter())
                outbox.put(None)
        finally:
            server.kill()
    return count / (moments[-1] - moments[0])


def _serve(answer: bytes) -> None:
    server = grpc.server(ThreadPoolExecutor(2))
    echo = grpc.stream_stream_rpc_method_handler(lambda requests, _: (answer for _ in requests))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", {"Echo": echo})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    select.select([sys.stdin], [], [], 2 * _SECONDS)  # until the parent is gone


if __name__ == "__main__":
    _serve(bytes(int(sys.argv[1])))
