"""Runs docs/guides/series.md and docs/reference/api.md."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, contents, make_texts, manifest_of, origins_in, slow, write
from tokprep import Job


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def documents(name, split="train"):
    return {(path, record) for _, path, record, _ in origins_in(f"outputs/{name}", split)}


@slow
def test_the_ablation_series():
    for seed, (name, count) in enumerate({"web": 16_000, "code": 5000, "books": 5000}.items()):
        write(f"data/{name}/a.jsonl", make_texts(count, seed))
    write("series/ablation.yaml", blocks("guides/series.md", "yaml")[0].encode())
    script = blocks("guides/series.md", "sh")[0].replace("python run.py", f"{sys.executable} {ROOT}/run.py")
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    assert re.search(r"left of web +\d\d%, about", done.stdout)

    names = ["baseline", "code_1", "code_3", "code_10", "anneal"]
    sets = [{path.name: path.read_bytes() for path in Path("outputs", name).glob("val_*")} for name in names]
    assert len(sets[0]) == 3 and all(one == sets[0] for one in sets)
    assert not any(documents(name) & documents("baseline", "val") for name in names)
    shares = [source["share"] for source in manifest_of("outputs/code_3")["sources"]]
    assert shares == pytest.approx([10 / 13, 3 / 13, 0], abs=0.001)
    assert not documents("anneal") & documents("code_3") and documents("anneal") & documents("baseline")
    fresh = Job.from_overrides(["reproduce=outputs/baseline", "output_dir=fresh"]).run()
    assert contents(fresh.folder) == contents("outputs/baseline") and fresh.tokens == 800_000 // 1024 * 1024
    exec(blocks("guides/series.md", "python")[0], found := {})
    assert [len(one) for one in found["validation"].values()] == [9, 9, 9]


def test_the_page_on_python(capsys):
    exec(blocks("reference/api.md", "python")[0], found := {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("And a second one.")
    assert found["job"].run().tokens == 500
