"""moto as an S3 service on loopback, in a process of its own so that jobs can fork, and with faults on request."""

import logging
import multiprocessing
import threading
from contextlib import contextmanager

from werkzeug import Request, Response
from werkzeug.serving import make_server

_FORK = multiprocessing.get_context("fork")


@contextmanager
def standin_s3():
    """Gives its URL, and a number to set: every so many requests fail, in turn before and after taking effect."""
    fail_every = _FORK.RawValue("i", 0)
    with serving(lambda: _with_faults(fail_every)) as url:
        yield url, fail_every


@contextmanager
def serving(make_application):
    ours, theirs = _FORK.Pipe()

    def serve():
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, make_application(), threaded=True)
        theirs.send(server.port)
        server.serve_forever()

    process = _FORK.Process(target=serve, daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{ours.recv()}"
    finally:
        process.kill()
        process.join()


def _with_faults(fail_every):
    from moto.server import create_backend_app

    moto, one_at_a_time, seen = create_backend_app("s3"), threading.Lock(), 0

    @Request.application
    def application(request):
        nonlocal seen
        with one_at_a_time:  # or else moto's conditional writes would not be atomic
            seen += 1
            turn, rest = divmod(seen, fail_every.value) if fail_every.value else (0, 1)
            if rest or turn % 2:
                reply = Response.from_app(moto, request.environ, buffered=True)
            else:
                request.get_data()
        return reply if rest else Response(status=503)

    return application
