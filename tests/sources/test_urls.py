"""https:// paths."""

import base64
import gzip
import os
import socket
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.standin_hub import Fault, parquet_of, tls_for_loopback
from tests.support import build, cli, contents, job, jsonl, make_texts, slow, texts_in
from tokprep import Job, TokprepError
from tokprep.sources import Files, Ingredient, Mix
from tokprep.storage.remote import http

TEXTS = make_texts(3000)
pytestmark = pytest.mark.usefixtures("no_long_waits")


@pytest.mark.thinned
@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_url_is_read_through_cut_connections(hub, name, takes_ranges):
    content = {"a.jsonl": jsonl(TEXTS), "a.jsonl.gz": gzip.compress(jsonl(TEXTS)), "a.parquet": parquet_of(TEXTS)}[name]
    hub.plain_files[f"/{name}"], hub.takes_ranges = content, takes_ranges
    hub.faults.append(Fault(name, 0, times=2, after=1))
    assert texts_in(build(f"{hub.url}/{name}")) == TEXTS


@slow
def test_a_large_remote_file_is_fetched_about_once(hub):
    texts = [text * 20 for text in TEXTS]
    hub.plain_files["/a.jsonl"] = jsonl(texts)
    assert texts_in(build(f"{hub.url}/a.jsonl")) == texts
    assert 8 << 20 < hub.bytes_sent("a.jsonl") < 1.05 * len(jsonl(texts))


def test_a_server_that_stays_down_is_an_error_and_never_skipped_as_damage(hub):
    hub.plain_files["/a.parquet"] = parquet_of(TEXTS)
    hub.faults.append(Fault("a.parquet", 500, times=4, after=1))
    with pytest.raises(TokprepError, match=r"Cannot reach .*HTTP 500"):
        build(Files(path=f"{hub.url}/a.parquet", on_error="skip"))
    assert texts_in(build(f"{hub.url}/a.parquet")) == TEXTS


@slow
def test_credentials_are_used_and_reach_no_file_or_message(hub):
    hub.plain_files["/a.jsonl"] = jsonl(["a"]) + b"broken\n"
    url = hub.url.replace("//", "//me:hunter2@") + "/a.jsonl?token=t0psecret&v=1"
    done = cli(
        f"source.path={url}",
        "source.on_error=fail,skip",
        "output_dir=${source.on_error}",
        "tokenizer=bytes",
        "-m",
        ok=False,
    )
    assert texts_in("skip") == ["a"]
    assert "line 2" in done.stdout
    assert hub.requests[-1].headers["Authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()
    assert hub.requests[-1].path.endswith("token=t0psecret&v=1")
    saved = (
        b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
        + (done.stdout + done.stderr).encode()
    )
    assert b"hunter2" not in saved and b"t0psecret" not in saved


class _ByQuery(BaseHTTPRequestHandler):
    """Serves the first parameter's value as three documents, with neither an ETag nor a date."""

    def do_GET(self):
        body = jsonl([parse_qsl(urlsplit(self.path).query)[0][1]] * 3)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def by_query():
    with ThreadingHTTPServer(("127.0.0.1", 0), _ByQuery) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/x.jsonl"
        server.shutdown()


def mix_of(*urls):
    return Mix(sources={str(number): Ingredient(source=Files(path=url)) for number, url in enumerate(urls)})


@pytest.mark.thinned
@pytest.mark.parametrize("parameter", ["author", "token"])
def test_urls_that_are_masked_alike_stay_apart(by_query, parameter):
    urls = [f"{by_query}?{parameter}={name}" for name in ("smith", "jones")]
    assert texts_in(build(mix_of(*urls), "mix")) == ["smith", "jones"] * 3
    assert texts_in(build([*urls, urls[0]], "list")) == ["smith"] * 3 + ["jones"] * 3
    jobs = [job(url, name) for url, name in zip(urls, "ab", strict=True)]
    assert [texts_in(each_job.run().folder) for each_job in jobs] == [["smith"] * 3, ["jones"] * 3]


@slow
def test_a_typed_mix_keeps_them_apart_and_goes_on_with_fresh_signatures(by_query):
    def run(signature):
        a, b = (f"{by_query}?author={name}&sig={signature}{name}" for name in ("smith", "jones"))
        done = cli("source=mix", f"source.sources={{a:{{path:{a}}},b:{{path:{b}}}}}", "tokenizer=bytes")
        return done.stdout + done.stderr

    printed = run("st4le")
    (folder,) = Path("outputs").glob("mix-*")
    before = contents(folder)
    printed += run("fr3sh")
    assert texts_in(folder) == ["smith", "jones"] * 3
    assert "Already finished" in printed and contents(folder) == before
    saved = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()) + printed.encode()
    assert b"st4le" not in saved and b"fr3sh" not in saved


def signed_urls(server, count, signature_length):
    return [f"{server}?n={number}&sig={number:x>{signature_length}}" for number in range(count)]


def test_many_signed_urls_stay_out_of_the_environment(by_query):
    before = dict(os.environ)
    assert len(texts_in(build(signed_urls(by_query, 40, 4000)))) == 3 * 40
    assert not any("sig=" in value for name, value in os.environ.items() if name not in before)
    subprocess.run([sys.executable, "-c", ""], check=True)


@slow
def test_many_typed_urls_reach_the_tasks_of_a_sweep(hub):
    """Together they are longer than one environment variable may be."""
    hub.plain_files["/a.jsonl"] = jsonl(["a"])
    urls = signed_urls(f"{hub.url}/a.jsonl", 40, 4000)
    lists = [
        f"source.sources.{name}.path=[{','.join(half)}]" for name, half in {"a": urls[:20], "b": urls[20:]}.items()
    ]
    cli("source=mix", *lists, "tokenizer=bytes", "output_dir=out", "resources=parallel", "resources.tasks=2")
    assert texts_in("out") == ["a"] * 40
    assert {hub.url + request.path for request in hub.requests} == set(urls)


def test_a_later_job_with_a_like_url_is_not_taken_for_finished(by_query):
    build(f"{by_query}?author=smith&sig=old")
    assert job(f"{by_query}?author=smith&sig=new").run().was_finished
    with pytest.raises(TokprepError, match="has changed"):
        build(f"{by_query}?author=jones&sig=new")


def test_a_masked_url_keeps_the_folder_name_of_the_first_release():
    assert Job(source=Files(path="https://example.org/x.jsonl?author=smith")).folder.name == "x-gpt2-npy-6cfa609f"


@pytest.fixture
def secure_url(hub, tmp_path):
    """Of a file behind TLS, whose certificate is signed by the authority in ca.pem."""
    hub.plain_files["/a.jsonl"] = jsonl(TEXTS)
    return hub.behind_tls(tls_for_loopback(tmp_path / "ca.pem")) + "/a.jsonl"


def test_https_is_read_through_a_cut_connection(hub, secure_url, tmp_path):
    hub.faults.append(Fault("a.jsonl", 0, after=1))
    trusting = {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    cli(f"source.path={secure_url}", "tokenizer=bytes", "output_dir=out", env=trusting)
    assert texts_in("out") == TEXTS


def test_an_unknown_certificate_is_named_and_the_remedy_works(hub, secure_url, tmp_path, monkeypatch):
    host = urlsplit(secure_url).netloc
    with pytest.raises(TokprepError, match=f"certificate of {host} cannot be verified: unable to get .*SSL_CERT_FILE"):
        build(secure_url)
    assert not hub.requests
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(TokprepError, match=r"Cannot read certificates from .*absent.pem"):
        build(secure_url)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert texts_in(build(secure_url)) == TEXTS


def test_a_certificate_for_another_host_is_refused(hub, tmp_path, monkeypatch):
    url = hub.behind_tls(tls_for_loopback(tmp_path / "ca.pem", name="example.org"))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with pytest.raises(TokprepError, match="cannot be verified: IP address mismatch"):
        build(f"{url}/a.jsonl")


@pytest.fixture
def closed_port():
    """A host and port on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def redirect(pattern, location, **headers):
    return Fault(pattern, 302, times=999, headers={"Location": location, **headers})


def test_a_failure_after_a_redirect_names_the_host_that_failed(hub, closed_port):
    hub.faults.append(redirect("a.jsonl", f"http://{closed_port}/a.jsonl?Signature=t0psecret"))
    with pytest.raises(TokprepError, match=rf"\({closed_port}: Connection refused, 4 tries\)") as raised:
        build(f"{hub.url}/a.jsonl")
    assert "t0psecret" not in "".join(traceback.format_exception(raised.value))


def test_a_login_and_cookies_follow_redirects_but_the_login_stays_on_its_server(hub):
    hub.plain_files["/c.jsonl"] = jsonl(["a"])
    hub.faults.append(redirect("a.jsonl", f"{hub.url}/b.jsonl", **{"Set-Cookie": "visit=1; Path=/b.jsonl"}))
    hub.faults.append(redirect("b.jsonl", f"{hub.cdn}/c.jsonl"))
    assert texts_in(build(hub.url.replace("//", "//me:p%40%C3%A9@") + "/a.jsonl")) == ["a"]
    second = hub.asked("b.jsonl")[0].headers
    assert second["Authorization"] == "Basic " + base64.b64encode("me:p@é".encode()).decode()
    assert second["Cookie"] == "visit=1"
    assert not any("Authorization" in request.headers for request in hub.asked("c.jsonl"))


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("/a.jsonl", "redirects without end"),
        ("ftp://127.0.0.1/a.jsonl", "not a valid http or https URL"),
        ("http://[broken/a.jsonl", "not a valid http or https URL"),
    ],
)
def test_a_useless_redirect_is_named(hub, location, message):
    hub.faults.append(redirect("a.jsonl", location))
    with pytest.raises(TokprepError, match=message):
        build(f"{hub.url}/a.jsonl")


def test_an_expired_link_gives_the_services_reason_and_no_more_of_its_answer(hub):
    body = b"<Error><Code>ExpiredToken</Code><Message>It&apos;s over.\x1b[2J</Message><Token-0>t0p</Token-0></Error>"
    hub.faults.append(Fault("a.jsonl", 400, body=body))
    with pytest.raises(TokprepError, match=r"HTTP 400: ExpiredToken: It's over.\\x1b\[2J\. .*fresh link") as raised:
        build(f"{hub.url}/a.jsonl")
    assert "t0p" not in str(raised.value)


@pytest.fixture
def set_proxies(monkeypatch):
    """Replace the environment's proxies, which a process otherwise reads only once for each server."""

    def set_proxies(**variables):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        http._client.cache_clear()

    yield set_proxies
    http._client.cache_clear()


def test_the_environments_proxy_is_used_with_its_login(hub, set_proxies):
    """The stand-in's two servers have the same files, so one can play the proxy of the other."""
    hub.plain_files["/a.jsonl"] = jsonl(TEXTS)
    set_proxies(http_proxy=hub.cdn.replace("//", "//me:hunter2@"))
    assert texts_in(build(f"{hub.url}/a.jsonl")) == TEXTS
    assert {request.path for request in hub.requests} == {f"{hub.url}/a.jsonl"}  # Only a proxy is told the host.
    assert hub.requests[-1].headers["proxy-authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()


def test_https_goes_through_a_proxys_tunnel(hub, secure_url, set_proxies, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    set_proxies(https_proxy=hub.cdn)
    assert texts_in(build(secure_url)) == TEXTS
    assert set(hub.tunnels) == {urlsplit(secure_url).netloc}


def test_a_proxy_that_is_down_is_named_and_no_proxy_avoids_it(hub, set_proxies, closed_port):
    hub.plain_files["/a.jsonl"] = jsonl(["a"])
    set_proxies(all_proxy=closed_port)
    with pytest.raises(TokprepError, match=f"the proxy {closed_port}: Connection refused"):
        build(f"{hub.url}/a.jsonl")
    set_proxies(all_proxy=closed_port, no_proxy="example.org,127.0.0.1")
    assert texts_in(build(f"{hub.url}/a.jsonl")) == ["a"]


def test_a_programs_debug_log_shows_no_signature(hub, caplog):
    hub.plain_files["/a.jsonl"] = jsonl(TEXTS)
    with caplog.at_level("DEBUG"):
        build(f"{hub.url}/a.jsonl?X-Amz-Signature=t0psecret")
    assert "GET /a.jsonl" in caplog.text and "t0psecret" not in caplog.text
