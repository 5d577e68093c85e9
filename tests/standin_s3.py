"""Run moto as a stand-in for S3, on loopback and with faults on request.

The server has a process of its own, because a job forks its workers and should not do so beside a server's threads.
"""

import logging
import multiprocessing
import threading
from contextlib import contextmanager

from werkzeug import Request, Response
from werkzeug.serving import make_server

_FORK = multiprocessing.get_context("fork")


@contextmanager
def standin_s3():
    """Start the server, and yield its URL and a shared number, `fail_every`.

    After `fail_every.value = n`, every n-th request gets a 503. Every other one of those still takes effect.
    """
    fail_every = _FORK.RawValue("i", 0)
    with serving(lambda: moto_application(fail_every)) as url:
        yield url, fail_every


@contextmanager
def serving(make_application):
    """Serve a WSGI application in a child process, and yield its URL. The application is made in the child."""
    port_receiver, port_sender = _FORK.Pipe()

    def serve():
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, make_application(), threaded=True)
        port_sender.send(server.port)
        server.serve_forever()

    process = _FORK.Process(target=serve, daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{port_receiver.recv()}"
    finally:
        process.kill()
        process.join()


def moto_application(fail_every=None):
    """Return moto's application, with atomic requests. With `fail_every`, it fails as `standin_s3` describes."""
    from moto.server import create_backend_app

    moto = create_backend_app("s3")
    lock = threading.Lock()
    request_count = 0

    @Request.application
    def application(request):
        nonlocal request_count
        with lock:  # Without it, moto's conditional writes would not be atomic.
            request_count += 1
            period = 0 if fail_every is None else fail_every.value
            if not period or request_count % period:
                return Response.from_app(moto, request.environ, buffered=True)
            takes_effect = request_count // period % 2 == 1
            if takes_effect:
                Response.from_app(moto, request.environ, buffered=True)
            else:
                request.get_data()  # The client reads no reply until it has sent its body.
            return Response(status=503)

    return application
