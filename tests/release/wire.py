"""Either end of protocol 1, played from recorded frames with gRPC alone."""

import base64
import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf import descriptor_pool, json_format, message_factory

SERVICE, METHOD, NAME_KEY = "dpzv.v1.Federation", "Exchange", "dpzv-client"
DEADLINE = 200
_DIRECT = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]


class Frames:
    """Between bytes and JSON, by the released definition of a frame."""

    def __init__(self, descriptor):
        self._pool = descriptor_pool.DescriptorPool()
        file = self._pool.AddSerializedFile(base64.b64decode(descriptor))
        self._class = message_factory.GetMessageClass(file.message_types_by_name["Frame"])

    def read(self, data):
        return json_format.MessageToDict(self._class.FromString(data))

    def write(self, frame):
        return json_format.ParseDict(frame, self._class()).SerializeToString()


@contextlib.contextmanager
def calling(address, name):
    """A function from a request's frame to the answer's."""
    outbox = queue.SimpleQueue()
    with grpc.insecure_channel(address, _DIRECT) as channel:
        answers = channel.stream_stream(f"/{SERVICE}/{METHOD}")(
            iter(outbox.get, None), DEADLINE, [(NAME_KEY, name)], wait_for_ready=True
        )

        def ask(frame):
            outbox.put(frame)
            return next(answers)

        try:
            yield ask
        finally:
            outbox.put(None)


@contextlib.contextmanager
def serving(answer):
    """The address of a server that gives `answer(client's name, frame)` to each frame."""

    def exchange(frames, context):
        for frame in frames:
            yield answer(dict(context.invocation_metadata())[NAME_KEY], frame)

    methods = {METHOD: grpc.stream_stream_rpc_method_handler(exchange)}
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE, methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait(DEADLINE)
