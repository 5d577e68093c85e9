"""A read-only stand-in for the Hub's data set API, on loopback, with a CDN, paging and faults on request.

It is written to satisfy the real clients, and was not compared with the real Hub. If a request for a file has a byte
range, the link to the CDN that it gets is valid only for that range. The real Hub is reported to do the same.
"""

import hashlib
import io
import json
import math
import re
import select
import socket
import ssl
import threading
import time
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import trustme

TOKEN = "hf_madeUpForTheStandIn"
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info|auth-check)(?:/([^/]+)(?:/(.*))?)?)?")
_RESOLVE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


@dataclass
class Request:
    """A request that the stand-in has received, and what it answered."""

    path: str
    headers: Message  # Its keys ignore case.
    port: int  # The client's port, which tells connections apart.
    at: float = field(default_factory=time.monotonic)
    status: int = 0
    sent: int = 0  # The bytes of the answer's body.
    in_flight: int = 0  # How many requests were waiting when it arrived, itself included.


@dataclass
class Fault:
    """A wrong answer to requests whose path matches `pattern`. It lets `after` of them through, and then fails `times`.

    With status 0, the right answer is begun, and the connection is cut halfway through its body.
    """

    pattern: str
    status: int
    times: int = 1
    after: int = 0
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    stall_seconds: float = 0


class StandinHub:
    """The servers, as a context manager. Tests set its attributes to change how it behaves."""

    def __init__(self):
        # What it serves
        self.commits = {}  # The files of each pair of a data set's name and a commit.
        self.entries = {}  # The listing of each such pair.
        self.heads = {}  # The latest commit of each data set.
        self.gated = set()  # The data sets that need `TOKEN`.
        self.plain_files = {}  # Bytes by URL path, for tests of plain HTTP.

        # How it answers
        self.faults = []
        self.takes_ranges = True
        self.page = 3  # The entries in one page of a listing.
        self.delay_seconds = 0
        self.resolve_limit = math.inf  # How many requests for files it allows in a second.

        # What it has seen
        self.requests = []
        self.tunnels = []  # The addresses for which it was used as a proxy.
        self.in_flight = 0
        self.resolves = 0  # The requests for files in the second that ends at `window_ends`.
        self.window_ends = 0

        self.lock = threading.Lock()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def __enter__(self):
        for server in self._servers:
            self._serve(server)
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def behind_tls(self, context):
        """Start one more server, which speaks TLS with this context, and return its URL."""
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._servers.append(server)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        self._serve(server)
        return f"https://127.0.0.1:{server.server_port}"

    def _serve(self, server):
        server.hub = self
        server.handle_error = lambda *_: None  # Clients hang up when they have enough, and that is no error.
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def env(self, home):
        """Return the variables that point a command at the stand-in. An empty `home` keeps real tokens out."""
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": "", "HF_HUB_DISABLE_XET": "1"}

    def be_the_hub(self, monkeypatch, home):
        """Point this process at the stand-in. Its clients may have read the environment already, so patch them."""
        import datasets
        from huggingface_hub import HfFileSystem, constants

        for key, value in self.env(home).items():
            monkeypatch.setenv(key, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, self.url)
        settings = {"ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_DISABLE_XET": True}
        for key, value in (settings | {"HF_HUB_CACHE": f"{home}/hub", "HF_TOKEN_PATH": f"{home}/token"}).items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", self.url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", f"{home}/datasets")
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        HfFileSystem.clear_instance_cache()

    def commit(self, name, files, configs=None, **card):
        """Give a data set a new head with these files, and return the commit.

        `configs` maps each config's name to the pattern of its training files. Each config also gets the keys `card`.
        """
        if configs:
            entries = [
                {"config_name": config, "data_files": [{"split": "train", "path": pattern}], **card}
                for config, pattern in configs.items()
            ]
            files = files | {"README.md": f"---\nconfigs: {json.dumps(entries)}\n---\n".encode()}
        file_ids = [(path, _oid(data)) for path, data in files.items()]
        sha = _oid(repr([name, *file_ids]).encode())
        self.commits[name, sha] = files
        self.entries[name, sha] = _entries(files)
        self.heads[name] = sha
        return sha

    def asked(self, pattern):
        """Return the requests so far whose path matches a regular expression."""
        return [request for request in self.requests if re.search(pattern, request.path)]

    def bytes_sent(self, pattern):
        """Count the bytes of the answers to those requests."""
        return sum(request.sent for request in self.asked(pattern))


def tls_for_loopback(ca_path, name="127.0.0.1"):
    """Return a server's TLS context, whose certificate a new authority has signed. That is written to `ca_path`."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


def parquet_of(records, **options):
    """Return a Parquet file's bytes. A string becomes a record with the field `text`."""
    rows = [{"text": record} if isinstance(record, str) else record for record in records]
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def _oid(data):
    return hashlib.sha1(data).hexdigest()


def _entries(files):
    """Map the path of each file and folder to its entry in a listing."""
    entries = {}
    for name, data in sorted(files.items()):
        for parent in reversed(PurePosixPath(name).parents[:-1]):
            entries[str(parent)] = {"type": "directory", "path": str(parent), "oid": "0" * 40, "size": 0}
        entries[name] = {"type": "file", "path": name, "oid": _oid(data), "size": len(data)}
    return entries


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        """Record a request, wait as long as the test wants, and answer it."""
        self.hub = self.server.hub
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        self.form = parse_qs(body.decode())
        self.query = {key: values[0] for key, values in parse_qs(url.query).items()}
        with self.hub.lock:
            self.hub.in_flight += 1
            self.record = Request(
                unquote(self.path), self.headers, self.client_address[1], in_flight=self.hub.in_flight
            )
            self.hub.requests.append(self.record)
            fault = self.take_fault()
        time.sleep(self.hub.delay_seconds + (fault.stall_seconds if fault else 0))
        with self.hub.lock:
            self.hub.in_flight -= 1
        self.cuts_connection = fault is not None and not fault.status
        if fault and fault.status:
            self.send(fault.status, fault.body or {"error": "a fault"}, fault.headers)
        elif self.headers.get("Authorization", "").startswith("Bearer") and TOKEN not in self.headers["Authorization"]:
            self.send(401, {"error": "Invalid credentials in Authorization header"})
        elif url.path.startswith("/cdn/") and self.query.get("range") not in (None, self.headers.get("Range")):
            self.send(403, {"error": "invalid range"})
        elif url.path.startswith("/cdn/"):
            _, _, owner, name, sha, path = unquote(url.path).split("/", 5)
            self.send_file(self.hub.commits[f"{owner}/{name}", sha][path])
        elif url.path in self.hub.plain_files:
            self.send_file(self.hub.plain_files[url.path])
        elif match := _API.fullmatch(url.path) or _RESOLVE.fullmatch(url.path):
            self.repository(url.path, *(unquote(group or "") for group in match.groups()))
        else:
            self.send(404, {"error": "no such route"})

    do_GET = do_HEAD = do_POST = answer

    def do_CONNECT(self):
        """Act as a proxy, and relay bytes to a port on loopback until either side closes."""
        self.server.hub.tunnels.append(self.path)
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as target:
            self.send_response(200)
            self.end_headers()
            peers = {self.connection: target, target: self.connection}
            while True:
                sender = select.select(list(peers), [], [])[0][0]
                data = sender.recv(1 << 16)
                if not data:
                    return
                peers[sender].sendall(data)

    def take_fault(self):
        """Return the fault that is due for this request, if any, and count it as used."""
        for fault in self.hub.faults:
            if fault.times and re.search(fault.pattern, self.record.path):
                if not fault.after:
                    fault.times -= 1
                    return fault
                fault.after -= 1
        return None

    def repository(self, route, name, action, revision, path):
        """Answer a request about a data set: for its commit, its listing, its access rights or a file."""
        if name not in self.hub.heads:
            return self.fail(404, "RepoNotFound")
        sha = self.hub.heads[name] if revision in ("", "main") else revision
        files = self.hub.commits.get((name, sha))
        if files is None:
            return self.fail(404, "RevisionNotFound")
        if action == "auth-check" and self.is_locked_out(name):
            return self.refuse_as_gated(name)
        if action == "resolve":
            return self.resolve(name, sha, files, path)
        if action == "tree":
            return self.tree(route, self.hub.entries[name, sha], path.strip("/"))
        if action == "paths-info":
            wanted_paths = self.form.get("paths", [])
            return self.send(200, [entry for key, entry in self.hub.entries[name, sha].items() if key in wanted_paths])
        return self.send(200, {"id": name, "sha": sha})

    def tree(self, route, entries, path):
        """Send one page of a folder's listing."""
        if path and entries.get(path, {}).get("type") != "directory":
            return self.fail(404, "EntryNotFound")
        prefix = f"{path}/" if path else ""
        listed = [key for key in entries if key.startswith(prefix)]
        if self.query.get("recursive", "").lower() != "true":
            listed = [key for key in listed if "/" not in key.removeprefix(prefix)]
        start = int(self.query.get("cursor", 0))
        stop = start + self.hub.page
        headers = {}
        if stop < len(listed):
            next_page = f"{self.hub.url}{route}?{urlencode(self.query | {'cursor': stop})}"
            headers["Link"] = f'<{next_page}>; rel="next"'
        return self.send(200, [entries[key] for key in listed[start:stop]], headers)

    def resolve(self, name, sha, files, path):
        """Answer a request for a file. A data file is redirected to the CDN, with a signed link."""
        if self.is_over_the_limit():
            return self.send(429, {"error": "too many requests"}, {"RateLimit": '"resolvers";r=0;t=1'})
        if self.is_locked_out(name) and path != "README.md":
            return self.refuse_as_gated(name)
        headers = {"X-Repo-Commit": sha}
        if path not in files:
            return self.fail(404, "EntryNotFound", headers)
        if path.endswith((".md", ".py")):
            return self.send_file(files[path], headers)
        headers |= {"X-Linked-Size": len(files[path]), "X-Linked-Etag": _oid(files[path])}
        signature = urlencode({"Signature": "s3cr3t", "range": self.headers.get("Range", "")})
        return self.send(302, b"", headers | {"Location": f"{self.hub.cdn}/cdn/{name}/{sha}/{path}?{signature}"})

    def is_locked_out(self, name):
        return name in self.hub.gated and self.headers.get("Authorization") != f"Bearer {TOKEN}"

    def refuse_as_gated(self, name):
        self.fail(401, "GatedRepo", {"X-Error-Message": f"Access to dataset {name} is restricted."})

    def is_over_the_limit(self):
        """Count this request for a file, and return whether this second has had too many."""
        hub = self.hub
        with hub.lock:
            if self.record.at >= hub.window_ends:
                hub.resolves = 0
                hub.window_ends = self.record.at + 1
            hub.resolves += 1
            return hub.resolves > hub.resolve_limit

    def send_file(self, data, headers=None):
        """Send a file, or the range of it that was asked for."""
        headers = (headers or {}) | {"ETag": f'"{_oid(data[:4096] + data[-4096:])}"'}
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (match and self.hub.takes_ranges):
            return self.send(200, data, headers)
        start = int(match[1])
        stop = min(int(match[2] or len(data)) + 1, len(data))
        if start >= stop:
            return self.send(416, b"", {"Content-Range": f"bytes */{len(data)}"})
        return self.send(206, data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"})

    def fail(self, status, code, headers=None):
        self.send(status, {"error": code}, {"X-Error-Code": code} | (headers or {}))

    def send(self, status, body, headers=None):
        """Send an answer. A body that is not bytes is sent as JSON."""
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
            headers = (headers or {}) | {"Content-Type": "application/json"}
        self.send_response(status)
        for key, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "HEAD":
            body = b""
        if self.cuts_connection:
            body = body[: len(body) // 2]
            self.close_connection = True
        self.record.status = status
        self.record.sent = len(body)
        self.wfile.write(body)
