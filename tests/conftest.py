import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
    TOKENIZERS_PARALLELISM="false",
    PYTHONDONTWRITEBYTECODE="",  # or each command that a test runs may compile the package again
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
    if "online" in getattr(item, "fixturenames", ()):
        item.add_marker("online")


def pytest_collection_modifyitems(config, items):
    cases, runs_all = Counter(), os.environ.get("TOKPREP_FULL_TESTS") or config.getoption("file_or_dir")
    for item in items:
        if item.get_closest_marker("thinned") and not runs_all:
            if cases[item.function] % 4:
                item.add_marker(
                    pytest.mark.skip(reason="one of many cases: name its file, or set TOKPREP_FULL_TESTS=1")
                )
            cases[item.function] += 1


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """A folder that all of pytest's processes share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _empty_cache(common):
    os.environ["TOKPREP_CACHE"] = str(common / "cache")


@pytest.fixture(autouse=True)
def _work_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _made_once(common, name, make):
    if not (common / name).exists():
        draft = common / f"{name}.{os.getpid()}"
        make().save_pretrained(draft)
        if not (common / name).exists():
            draft.rename(common / name)
    return str(common / name)


@pytest.fixture(scope="session")
def llama_like(common):
    from tests.tokenization.made import llama_like

    return _made_once(common, "llama_like", llama_like)


@pytest.fixture(scope="session")
def wide(common):
    """A byte-level tokenizer whose EOS is 65,536, one more than 16 bits hold."""
    from tests.tokenization.made import wide

    return _made_once(common, "wide", wide)


@pytest.fixture
def hub():
    from tests.standin_hub import StandinHub

    with StandinHub() as standin:
        yield standin


@pytest.fixture
def here(hub, monkeypatch, tmp_path):
    """The stand-in, as the Hub of this very process."""
    hub.be_the_hub(monkeypatch, tmp_path / "hf")
    return hub


@pytest.fixture
def no_long_waits(monkeypatch):
    for name in ("WAITS_SECONDS", "FIRST_CONTACT_WAITS_SECONDS"):
        monkeypatch.setattr(f"tokprep.storage.remote.http.{name}", (0, 0, 0))


@pytest.fixture
def online(hub, tmp_path):
    """The environment in which a command sees the stand-in as the Hub. The clients read it when they are imported."""
    return hub.env(tmp_path / "hf")


@pytest.fixture(scope="session")
def gpt2_folder(common):
    """For commands that see the stand-in, which has no models."""
    from tests.support import GPT2, auto

    return _made_once(common, "gpt2", lambda: auto(GPT2))
