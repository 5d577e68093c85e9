"""Record what a release makes of the pinned jobs. The files in tests/fixtures came from commit 4d23372:

PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/release/record.py tests/fixtures
"""

import json
import os
import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path
from runpy import run_path

import xxhash

PLACEHOLDER = "/corpus"


def relocate(folder, old, new):
    """Make an output look as if its inputs had been in another folder."""
    texts = ("plan.json", "journal", "config.yaml", "skipped.log", "manifest.json")
    for path in (path for name in texts for path in folder.rglob(name)):
        path.write_bytes(path.read_bytes().replace(f"{old}/".encode(), f"{new}/".encode()))
    if (path := folder / "manifest.json").exists():
        manifest = json.loads(path.read_bytes()) | {"xxh3": "0" * 16}
        for name, file in manifest["other_files"].items():
            content = (folder / name).read_bytes()
            file.update(size=len(content), xxh3=xxhash.xxh3_64_hexdigest(content))
        unsealed = json.dumps(manifest, indent=2) + "\n"
        manifest["xxh3"] = xxhash.xxh3_64_hexdigest(unsealed.encode())
        path.write_text(json.dumps(manifest, indent=2) + "\n")


def stop_after_shards(job, shards):
    """Die at the first sync after that many shards have appeared."""
    if not (child := os.fork()):
        sync, owner, seen = os.fsync, os.getpid(), count()

        def deadly(descriptor):
            if os.getpid() == owner and len(list(job.folder.glob("train_*"))) >= shards and next(seen):
                os._exit(0)
            sync(descriptor)

        os.fsync = deadly
        job.run()
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def record(fixtures, corpus):
    cases = type(sys)("tests.release.cases")  # by its path, as the release has a package named tests too
    sys.modules[cases.__name__] = cases
    vars(cases).update(run_path(str(Path(__file__).with_name("cases.py")), run_name=cases.__name__))
    cases.write_corpus(corpus)
    results = {}
    for name, settings in cases.golden(corpus).items():
        folder = cases.job(corpus / ("tokens" if name == "plain" else name), **settings).run().folder
        results[name] = cases.result_of(folder)
    stored = {}
    for name, settings in cases.stored(corpus).items():
        stored[name] = cases.result_of(cases.job(corpus / "finished" / name, **settings).run().folder)
        stop_after_shards(cases.job(corpus / "unfinished" / name, workers=1, **settings), 2 if name == "parts" else 1)
        for state in ("finished", "unfinished"):
            target = fixtures / "begun_in_format_1" / state / name
            shutil.copytree(corpus / state / name, target, ignore=shutil.ignore_patterns("locks", "spool-*"))
            relocate(target, corpus, PLACEHOLDER)
    found = {"jobs": results, "stored": stored, "sampler": cases.sampler_orders(), "folders": cases.folder_names()}
    (fixtures / "golden.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(sys.argv[1]), Path(scratch))
