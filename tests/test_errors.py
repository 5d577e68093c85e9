"""The system's errors name the place and the remedy."""

import errno
import pickle

import numpy as np
import pytest

from tests.support import build, write
from tokprep.errors import TokprepError, explained, from_os_error, log, writing_to


@pytest.mark.parametrize(
    ("code", "file", "message"),
    [
        (errno.ENOSPC, None, r"no room in the scratch folder, /fast\. .*\(resources\.scratch=\.\.\.\)"),
        (errno.EDQUOT, "/fast/a", r"/fast/a\. There is no room in the scratch folder"),
        (errno.ENOSPC, "/out/a", r"no room in the output folder, /out\. .*\(output_dir=\.\.\.\)"),
        (errno.ENOSPC, "/faster/a", r"/faster/a\. Free some space, then"),
        (errno.EACCES, "/fast/a", r"permissions .*\(resources\.scratch=\.\.\.\)"),
    ],
)
def test_the_innermost_label_that_fits_wins_and_survives_pickling(code, file, message):
    output = writing_to("the output folder", "/out", "output_dir")
    with pytest.raises(OSError) as raised, output, writing_to("the scratch folder", "/fast", "resources.scratch"):
        raise OSError(code, "Trouble", file)
    with pytest.raises(TokprepError, match=message):
        raise from_os_error(pickle.loads(pickle.dumps(raised.value)))


def test_a_job_that_fails_before_its_first_shard_claims_none():
    with pytest.raises(TokprepError, match=r"source.on_error=skip .* run the command again") as failure:
        build(write("a.jsonl", b"damaged\n"))
    assert "shards" not in str(failure.value)


def test_a_failed_allocation_is_explained():
    with pytest.raises(TokprepError, match=r"Out of memory\. Lower resources\.workers"), explained():
        np.empty(1 << 60, np.uint8)


def test_errors_and_log_messages_show_terminal_escapes_as_text(caplog):
    name = "a\x1b[2Jb\x07.npy"
    assert str(TokprepError(f"{name} is damaged.\nDelete it.")) == "a\\x1b[2Jb\\x07.npy is damaged.\nDelete it."
    log.warning(f"{name} is damaged.")
    assert caplog.messages == ["a\\x1b[2Jb\\x07.npy is damaged."]
