"""A recipe names the folder or bucket from which the trainer will really read."""

import shlex
from pathlib import Path

from tests.support import build, write
from tokprep.reading.output import Output
from tokprep.sinks import Mds, Npy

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
