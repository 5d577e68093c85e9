"""moto as an S3 service on loopback, in a process of its own so that jobs can fork, and with faults on request."""

import logging
import multiprocessing
import threading
from contextlib import contextmanager

_FORK = multiprocessing.get_context("fork")


@contextmanager
def standin_s3():
    """Gives its URL, and a number to set: every so many requests fail, in turn before and after taking effect."""
    fail_every, (ours, theirs) = _FORK.RawValue("i", 0), _FORK.Pipe()
    server = _FORK.Process(target=_serve, args=(theirs, fail_every), daemon=True)
    server.start()
    try:
        yield f"http://127.0.0.1:{ours.recv()}", fail_every
    finally:
        server.kill()
        server.join()


def _serve(pipe, fail_every):
    from moto.server import create_backend_app
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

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

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    pipe.send(server.port)
    server.serve_forever()
