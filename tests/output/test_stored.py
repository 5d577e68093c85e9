"""What earlier releases stored still opens, and a stranger's folder can do no harm."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, build, contents, inspect, job, manifest_of, verify, write
from tokprep import TokenDataset, TokprepError, sinks
from tokprep.output.compat import FORMAT_VERSION
from tokprep.packers import BestFit
from tokprep.sources import Tokens

FIXTURES = ROOT / "tests/fixtures"
ROWS = [[*b"one", 256, *"三".encode(), 256], [*"zwölf".encode(), 256, 256], [*b"2", *[256] * 7]]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_output_of_each_format_version_opens(version):
    folder = Path(shutil.copytree(FIXTURES / f"format_{version}", "out")).absolute()
    assert manifest_of(folder)["format_version"] == version
    assert [item["input_ids"].tolist() for item in TokenDataset(folder)] == ROWS
    assert verify(folder, 1)["sound"]
    assert inspect(folder, "train", 1, None)["rows"][0]["segments"][0]["text"] == "zwölf<|endoftext|>"
    assert manifest_of(build(Tokens(path=folder), "converted"))["documents"] == 4
    # Its identity, plan and journal are still understood: the manifest comes out of them again.
    before = contents(folder)
    same = job("/corpus/a.jsonl", sink=sinks.Npy(shard_tokens=16), seq_len=8, packer=BestFit())
    assert same.run().was_finished
    (folder / "config.yaml").unlink()
    assert not same.run().was_finished
    assert contents(folder).keys() == before.keys()
    assert manifest_of(folder)["shards"] == json.loads(before["manifest.json"])["shards"]


def test_the_mask_and_the_kept_fields_of_format_2_open():
    folder = FIXTURES / "format_2_with_columns"
    data = TokenDataset(folder, labels=True)
    assert data[0]["input_ids"].tolist() == [*b"[user]a", 256, *b"[assistant]b", 256, 256, 256, 256]
    assert data[0]["labels"].tolist() == [-100] * 19 + [*b"b", 256] + [-100] * 3
    assert data.origins(0)[0]["id"] == "first" and verify(folder, 1)["sound"]
    assert manifest_of(folder)["sources"][0]["removed"] == {"dedup": 1} and (folder / "removed.log").exists()


def edited(change):
    folder = build(write("a.jsonl", ["abcd"]), seq_len=2)
    manifest = manifest_of(folder)
    change(manifest)
    write("out/manifest.json", json.dumps(manifest).encode())
    shutil.rmtree("out/.tokprep")
    return folder


def test_a_later_format_is_refused_with_the_remedy():
    with pytest.raises(TokprepError, match="Upgrade tokprep"):
        TokenDataset(edited(lambda manifest: manifest.update(format_version=FORMAT_VERSION + 1)))


@pytest.mark.parametrize("name", ["../private.npy", "{}/private.npy", "link.npy"])
def test_a_manifest_cannot_lead_out_of_its_folder(name, tmp_path):
    name = name.format(tmp_path)

    def redirect(manifest):
        shard = manifest["shards"][0]
        shard["files"][name] = shard["files"].pop(shard["file"])
        shard["file"] = name

    folder = edited(redirect)
    shutil.copy("out/train_000000.npy", "private.npy")
    Path("out/link.npy").symlink_to(tmp_path / "private.npy")
    for use in (
        lambda: TokenDataset(folder),
        lambda: build(Tokens(path=folder), "b"),
        lambda: build("a.jsonl", overwrite=True),
    ):
        with pytest.raises(TokprepError, match="outside itself"):
            use()
    assert Path("private.npy").exists()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_no_pickle_is_ever_loaded():
    import numpy as np

    folder = build(write("a.jsonl", ["abcd"]), sink=sinks.Text(), seq_len=2)
    size = (folder / "train_000000.pt").stat().st_size
    with zipfile.ZipFile(folder / "train_000000.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Trap()))
    manifest = manifest_of(folder)
    manifest["shards"][0]["files"]["train_000000.pt"]["size"] += (folder / "train_000000.pt").stat().st_size - size
    write("out/manifest.json", json.dumps(manifest).encode())
    inspect(folder, "train", 0, None)
    np.save("objects.npy", np.array([Trap()]))
    for path in ("objects.npy", folder / "train_000000.pt"):
        with pytest.raises(TokprepError):
            TokenDataset(path, 1, dtype="uint16")
    assert not Path("ran").exists()
