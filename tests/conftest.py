"""The environment and the fixtures of all tests. Each test runs in an empty folder of its own."""

import gc
import os
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
    TOKENIZERS_PARALLELISM="false",
    PYTHONDONTWRITEBYTECODE="",  # Without bytecode, each command that a test runs compiles the package again.
    OMP_NUM_THREADS="1",
    NO_PROXY="127.0.0.1,localhost",
)
pytest.register_assert_rewrite("tests.support", "tests.release.cases", "tests.release.snapshots")
EXAMPLES = 60 if os.environ.get("TOKPREP_FULL_TESTS") else 25
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=EXAMPLES,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    """Give the marker `online` to each test that uses the fixture of that name."""
    if "online" in getattr(item, "fixturenames", ()):
        item.add_marker("online")


def pytest_collection_modifyitems(config, items):
    """Skip three of every four cases of a `thinned` test, unless files are named or all tests are asked for."""
    if os.environ.get("TOKPREP_FULL_TESTS") or config.getoption("file_or_dir"):
        return
    skip = pytest.mark.skip(reason="one of many cases: name its file, or set TOKPREP_FULL_TESTS=1")
    cases_seen = Counter()
    for item in items:
        if item.get_closest_marker("thinned"):
            if cases_seen[item.function] % 4:
                item.add_marker(skip)
            cases_seen[item.function] += 1


def pytest_collection_finish():
    """Spare the garbage collector from walking torch and the other imported libraries again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """A folder that all of pytest's processes share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _empty_cache(common):
    """Keep the tests out of the user's own tokenizer cache."""
    os.environ["TOKPREP_CACHE"] = str(common / "cache")


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _saved_once(common, name, make_tokenizer):
    """Make and save a tokenizer unless that has been done, and return its folder."""
    folder = common / name
    if not folder.exists():
        draft = common / f"{name}.{os.getpid()}"
        make_tokenizer().save_pretrained(draft)
        if not folder.exists():  # Another of pytest's processes may have been quicker.
            draft.rename(folder)
    return str(folder)


@pytest.fixture(scope="session")
def llama_like(common):
    """The folder of a small tokenizer that is built like Llama's."""
    from tests.tokenization.made import llama_like

    return _saved_once(common, "llama_like", llama_like)


@pytest.fixture(scope="session")
def wide(common):
    """The folder of a byte-level tokenizer whose EOS is 65,536, one more than 16 bits hold."""
    from tests.tokenization.made import wide

    return _saved_once(common, "wide", wide)


@pytest.fixture
def hub():
    """A running stand-in for the Hub. The fixtures `here` and `online` point clients at it."""
    from tests.standin_hub import StandinHub

    with StandinHub() as standin:
        yield standin


@pytest.fixture
def here(hub, monkeypatch, tmp_path):
    """The stand-in for the Hub, with the clients in this process pointed at it."""
    hub.be_the_hub(monkeypatch, tmp_path / "hf")
    return hub


@pytest.fixture
def shrink(monkeypatch):
    """A function that gives every job of a test other `Sizes`, as in `shrink(chunk_bytes=100)`. Calls add up."""
    from tokprep.runtime import Resources

    def change(**sizes):
        monkeypatch.setattr(Resources, "sizes", replace(Resources().sizes, **sizes))

    return change


@pytest.fixture
def no_long_waits(monkeypatch):
    """Retry failed downloads without waiting."""
    for name in ("WAITS_SECONDS", "FIRST_CONTACT_WAITS_SECONDS"):
        monkeypatch.setattr(f"tokprep.storage.remote.http.{name}", (0, 0, 0))


@pytest.fixture
def online(hub, tmp_path):
    """The environment variables that point a command's clients at the stand-in for the Hub."""
    return hub.env(tmp_path / "hf")


@pytest.fixture(scope="session")
def gpt2_folder(common):
    """The folder of GPT-2's tokenizer. Commands that use the stand-in need it, as that has no models."""
    from tests.support import GPT2, auto

    return _saved_once(common, "gpt2", lambda: auto(GPT2))
