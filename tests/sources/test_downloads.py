"""Downloading ahead of the workers, within what the Hub allows."""

import gzip
import math
import os
import random
import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from urllib import request

import pytest

from tests.interrupting import crashes
from tests.standin_hub import TOKEN, Fault, parquet_of, tls_for_loopback
from tests.support import FULL, build, byte_ids, contents, ids_in, job, jsonl, make_texts, slow, texts_in, wait_for
from tokprep import TokprepError
from tokprep.inputs import Input, Unit
from tokprep.runtime import Resources
from tokprep.runtime.pool import Pool
from tokprep.sources import Hub
from tokprep.storage.remote import http
from tokprep.storage.remote import hub as hub_client
from tokprep.storage.remote.file import RemoteFile
from tokprep.storage.remote.prefetch import DownloadPool, Prefetcher

pytestmark = pytest.mark.usefixtures("no_long_waits")
TEXTS = make_texts(6000)
PIECE_BYTES = 16 << 10
BLOCKED = {"X-Error-Message": "Not in your region."}


@pytest.fixture(autouse=True)
def _small_pieces_and_units(monkeypatch, tmp_path, shrink):
    shrink(download_piece_bytes=PIECE_BYTES, remote_strides=(200_000, 200_000))
    monkeypatch.setenv("TOKPREP_CACHE", str(tmp_path / "cache"))


def three_kinds(hub):
    files = {
        "train-0.parquet": parquet_of(TEXTS[:4000], row_group_size=100, compression="none"),
        "train-1.jsonl": jsonl(TEXTS[4000:5500]),
        "train-2.jsonl.gz": gzip.compress(jsonl(TEXTS[5500:])),
    }
    hub.commit("a/b", files)
    return "hf://datasets/a/b/train-*"


def with_connections(base_job, connections, workers=2):
    return replace(base_job, resources=Resources(workers=workers, connections=connections))


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("connections", [1, 8])
def test_each_file_is_resolved_once_and_connections_are_kept(here, connections):
    here.delay_seconds = 0.005
    assert texts_in(with_connections(job(three_kinds(here)), connections).run().folder) == TEXTS
    assert [len(here.asked(f"/resolve/.*train-{number}")) for number in range(3)] == [1, 1, 1]
    ranges = here.asked("/cdn/")
    assert {asked.status for asked in ranges} == {206}
    assert len({asked.port for asked in ranges}) <= max(connections, 2) < len(ranges) / 3


@slow
def test_one_compressed_file_comes_in_parallel_ranges(hub):
    hub.plain_files["/a.jsonl.gz"], hub.delay_seconds = gzip.compress(jsonl(TEXTS), 0), 0.03
    assert texts_in(with_connections(job(f"{hub.url}/a.jsonl.gz"), 6, workers=1).run().folder) == TEXTS
    assert 4 <= max(asked.in_flight for asked in hub.requests) <= 6
    assert hub.bytes_sent("a.jsonl") < 1.1 * len(hub.plain_files["/a.jsonl.gz"])


def test_memory_goes_to_a_sources_earliest_reads_and_every_source_has_a_share(hub):
    size = 4 * PIECE_BYTES
    pool = DownloadPool(connections=2, piece_bytes=PIECE_BYTES)  # Its memory holds two of the files.
    prefetchers = {}
    for name, source in {"a0": 0, "a1": 0, "a2": 0, "b0": 1}.items():
        hub.plain_files[f"/{name}"] = bytes(size)
        prefetchers[name] = Prefetcher(pool, source, math.inf)
        prefetchers[name].add(Unit(Input(path=f"{hub.url}/{name}", size=size), 0, size), lambda _: [range(size)])
        prefetchers[name].begin()
        if name != "a2":
            wait_for(lambda name=name: hub.bytes_sent(name) == size)
    assert not hub.asked("a2")

    # A read that is out of turn still gets its bytes, and more than one piece at a time.
    with prefetchers["a2"].open(Unit(Input(path=f"{hub.url}/a2", size=size), 0, size)) as file:
        wait_for(lambda: len(hub.asked("a2")) >= 2)
        assert file.read() == bytes(size)
    pool.threads.shutdown()


@slow
def test_neighbouring_row_groups_share_a_request(hub, shrink):
    shrink(download_piece_bytes=1 << 20)
    hub.plain_files["/a.parquet"] = parquet_of(TEXTS, row_group_size=20, compression="none")
    assert texts_in(build(f"{hub.url}/a.parquet")) == TEXTS
    assert len(hub.requests) < 30  # for 300 row groups


@slow
def test_downloads_stay_only_a_little_ahead_of_a_job_that_stops(hub):
    noise = random.Random(0).randbytes(4 << 20).hex()
    content = jsonl(TEXTS[:50]) + b"broken\n" + jsonl(noise[start:][:1000] for start in range(0, 4 << 20, 1000))
    hub.plain_files["/a.jsonl.gz"] = gzip.compress(content * 4, 1)
    with pytest.raises(TokprepError, match="line 51"):
        with_connections(job(f"{hub.url}/a.jsonl.gz"), 8).run()
    assert hub.bytes_sent("a.jsonl") < len(hub.plain_files["/a.jsonl.gz"]) / 4


@slow
def test_a_failure_past_the_budget_does_not_matter(here):
    here.faults.append(Fault("train-[12]", 404, times=99))
    assert ids_in(build(three_kinds(here), max_tokens=500_000)) == byte_ids(TEXTS)[:500_000]


@slow
def test_the_limit_on_resolves_is_waited_out(here):
    here.resolve_limit = 2
    assert texts_in(build(three_kinds(here))) == TEXTS
    statuses = [asked.status for asked in here.asked("/resolve/")]
    assert statuses.count(302) == 3 < len(statuses)


@slow
def test_faults_and_kills_change_no_byte(here):
    settings = {"source": three_kinds(here), "shard_tokens": 200_000, "shuffle": "window"}
    expected = contents(build(out="expected", **settings))
    for step in count(12, 7 if FULL else 25):
        here.faults[:] = [Fault("/cdn/", status, after=step % 5 + 6) for status in (0, 403, 503)]
        if not crashes(job(**settings).run, step, workers_too=True):
            break
    assert step > 12 and contents("out") == expected
    assert {403, 503} < {asked.status for asked in here.requests}


@slow
@pytest.mark.thinned
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault("/cdn/", 403, times=999), r"Cannot reach hf://.* \(127.0.0.1:\d+: HTTP 403, 4 tries"),
        (Fault("/cdn/", 402, times=999), "allowance is used up"),
        (Fault("/resolve/", 402, times=999), "allowance is used up"),
        (Fault("/resolve/", 403, times=999, headers={"X-Error-Code": "GatedRepo"}), "a/b is gated"),
        (Fault("/resolve/", 403, times=999, headers=BLOCKED), r"refuses access to a/b \(HTTP 403: Not in your region"),
    ],
)
def test_each_refusal_of_a_download_has_its_own_cause(here, fault, message):
    here.faults.append(fault)
    with pytest.raises(TokprepError, match=message):
        build(three_kinds(here))
    here.faults.clear()
    assert texts_in(build(three_kinds(here))) == TEXTS


@pytest.mark.parametrize("route", [r"/api/datasets/a/b(\?|$)", "README.md", "/tree/"])
def test_a_403_while_listing_gives_the_hubs_reason_at_once(here, route):
    here.commit("a/b", {"train.jsonl": jsonl(["a"])}, {"default": "*.jsonl"})
    here.faults.append(Fault(route, 403, times=999, headers=BLOCKED))
    with pytest.raises(TokprepError, match=r"refuses access to a/b \(HTTP 403: Not in your region") as raised:
        Hub(name="a/b").listing()
    assert "gated" not in str(raised.value)


def test_a_gated_data_set_gives_the_hubs_reason(here):
    here.commit("a/b", {"train.jsonl": jsonl(["a"])}, {"default": "*.jsonl"})
    here.gated.add("a/b")
    with pytest.raises(TokprepError, match=r"a/b is gated .*Access to dataset a/b is restricted.*hf auth login"):
        Hub(name="a/b").listing()


def test_a_retry_names_the_cdn_if_that_is_what_failed(here, caplog, monkeypatch):
    monkeypatch.setattr(http, "time", SimpleNamespace(monotonic=time.monotonic, sleep=lambda seconds: None))
    monkeypatch.setattr(http, "_quiet_until", 0.0)
    commit = here.commit("a/b", {"a.jsonl": b"content"})
    here.faults.append(Fault("/cdn/", 503, headers={"Retry-After": "20"}))
    with caplog.at_level("INFO"), RemoteFile(Input(path=f"hf://datasets/a/b@{commit}/a.jsonl", size=7), 7) as file:
        assert file.read() == b"content"
    assert f"({here.cdn.removeprefix('http://')}: HTTP 503). Trying again in 20 s." in caplog.text


def test_the_hubs_bad_certificate_is_named_at_once(here, monkeypatch):
    url = here.behind_tls(tls_for_loopback("ca.pem"))
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
    with pytest.raises(TokprepError, match=f"certificate of {url.removeprefix('https://')} .*SSL_CERT_FILE"):
        Hub(name="a/b").listing()


@slow
def test_a_bad_token_is_named_and_never_shown(here, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", bad := "hf_thisOneWasRevokedLongAgo")
    with pytest.raises(TokprepError, match=r"does not accept your token.*unset HF_TOKEN") as raised:
        build(three_kinds(here))
    assert bad not in str(raised.value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert texts_in(build(three_kinds(here))) == TEXTS


@slow
def test_a_listing_that_stalls_is_given_up_and_tried_again(here, monkeypatch):
    monkeypatch.setattr(hub_client, "TIMEOUT_SECONDS", 0.3)
    here.faults.append(Fault("/tree/", 200, stall_seconds=60))
    assert texts_in(build(three_kinds(here))) == TEXTS
    assert [asked.status for asked in here.asked("/tree/")][:2] == [0, 200]


def test_a_commits_listing_is_kept_on_disk(here):
    def paths():
        here.requests.clear()
        return [Path(file.path).name for file in Hub(name="a/b").listing().inputs]

    here.commit("a/b", {f"train-{number}.jsonl": jsonl(["a"]) for number in range(7)})
    assert len(first := paths()) == 7
    assert paths() == first and len(here.requests) == 1  # which finds the commit
    for path in Path("cache/listings").iterdir():
        path.write_bytes(path.read_bytes().replace(b"train-3", b"train-9"))
    assert paths() == first
    here.commit("a/b", {"train.jsonl": jsonl(["a"])})
    assert paths() == ["train.jsonl"]


def proxies_without_asking_the_system():
    return request.getproxies_environment(), os.getpid()


def test_on_macos_only_the_jobs_own_process_asks_the_system_for_proxies(monkeypatch):
    """There, Python asks the system unless the environment names a proxy, or hosts that need none."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(request, "getproxies", lambda: {"https": f"http://127.0.0.1:9/{os.getpid()}"})
    with Pool(1) as pool:
        proxies, worker = pool.next(pool.call(proxies_without_asking_the_system))
    assert proxies == {"https": f"http://127.0.0.1:9/{os.getpid()}", "no": "localhost,127.0.0.1"}
    assert worker != os.getpid() and not request.getproxies_environment()
