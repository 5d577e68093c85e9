"""A recipe names the folder or bucket from which the trainer will really read."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support import build, make_texts, write
from tokprep.packers import Pad
from tokprep.reading.output import Output
from tokprep.sinks import Datatrove, Llmc, Mds, NanoGpt, Npy, Parquet

URL = "s3://bucket/run"


def test_a_download_goes_into_a_folder_that_is_not_in_use():
    manifest = Output.open(build(write("a.jsonl", ["abc"]), "outputs/run")).manifest
    Path("outputs/run-2").symlink_to("nowhere")
    copy = str(Path("outputs/run-3").absolute())
    download, load = Npy().recipe_at(manifest, URL)
    assert shlex.split(download) == ["aws", "s3", "sync", URL, copy]
    assert load == f"tokprep.TokenDataset({copy!r}, seq_len=1024)"


def test_an_output_that_was_moved_is_named_where_it_is_now():
    moved = build(write("a.jsonl", ["abc"]), "old", sink=Mds(), seq_len=2).rename(Path("new").absolute())
    manifest = Output.open(moved).manifest
    assert f"local={str(moved)!r}," in Mds().recipe_at(manifest, moved)[0]
    assert f"remote={URL!r}," in Mds().recipe_at(manifest, URL)[0]


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("sink", "settings"),
    [
        (Datatrove(), {"val_fraction": 0.2, "val_per_source": True, "seq_len": 64}),
        (Llmc(), {}),
        (Llmc(dtype="uint32"), {}),
        (NanoGpt(), {}),
        (Mds(), {"seq_len": 64, "packer": Pad()}),
        (Parquet(), {"seq_len": 64, "packer": Pad()}),
    ],
)
def test_comments_are_sentences_that_say_what_to_do(sink, settings):
    folder = build(write("a.jsonl", make_texts(30)), sink=sink, **settings)
    comments = [line.partition("# ")[2] for line in sink.recipe(Output.open(folder).manifest, folder) if "# " in line]
    instruction = r"(For [^,]+, |Or )?(add|build|ignore|keep|link|pass|put|use) .*\."
    assert comments
    assert [comment for comment in comments if not re.fullmatch(instruction, comment, re.IGNORECASE)] == []
