"""A bucket for the test cluster. This program runs on the login host, whose network has no route out of the cluster.

python -m tests.cluster.bucket serve              serve an empty bucket, and print the server's URL
python -m tests.cluster.bucket download FOLDER    copy all objects to a folder
"""

import logging
import sys
from pathlib import Path

NAME = "bucket"

_HOST = "login"  # Only the cluster's own /etc/hosts has this name.


def serve():
    from werkzeug.serving import make_server
    from werkzeug.test import Client

    from tests.standin_s3 import moto_application

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = moto_application()
    assert Client(application).put(f"/{NAME}").status_code == 200
    server = make_server(_HOST, 0, application, threaded=True)
    address, port = server.server_address
    print(f"http://{address}:{port} is ready", flush=True)
    server.serve_forever()


def download(folder):
    import boto3

    for stored in boto3.resource("s3").Bucket(NAME).objects.all():
        path = Path(folder, stored.key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(stored.get()["Body"].read())


if __name__ == "__main__":
    {"serve": serve, "download": download}[sys.argv[1]](*sys.argv[2:])
