"""Nodes that die or stall, and a file system that caches. Each output has the bytes that one machine gives."""

import re
import sys

import pytest

from tests.cluster.hosts import GATED, SLURM
from tests.support import make_texts, manifest_of, wait_for, write

OUT = "output_dir=out"
PLAIN = ("source.path=a.jsonl", "sink.shard_tokens=50k")
DEDUP = (*PLAIN, "transform=[dedup]")


def give_up_on(node, login):
    """Do what SLURM does when a node has not answered for five minutes, which requeues its jobs."""
    login.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")


@pytest.fixture
def reboot_later(login):
    """A list for the nodes that a test breaks. They work again for the next test."""
    nodes = []
    yield nodes
    for node in nodes:
        login.cluster.control("power-off", node)
        login.cluster.control("power-on", node)
        wait_for(lambda node=node: login.run("sinfo", "--noheader", "-p", "main", "-n", node, "--format=%t") == "idle")


def test_after_a_power_cut_the_requeued_task_waits_out_the_dead_nodes_lock(login, reboot_later):
    write(login.folder / "a.jsonl", make_texts(6000))
    waiting = login.start(*SLURM, *GATED, OUT)
    login.wait_for_file("out/train_000001.npy")
    waiting.wait_to_say("1 running")
    (node,) = login.jobs(columns="%N")
    reboot_later.append(node)
    login.cluster.control("power-off", node)
    give_up_on(node, login)
    assert login.run("sh", "-c", "flock --nonblock out/.tokprep/locks/part-0/flock true || echo held") == "held"
    login.open_the_gate()
    waiting.wait_to_say(f"was requeued from {node}")
    log = re.search(r"was requeued.* Its log is (\S+)", waiting.finish())[1]
    assert "no longer renews its lease" in (login.folder / log).read_text()
    login.assert_same_as_on_one_machine(*GATED)


def write_texts_with_copies(login):
    """Write the input, and return its number of different texts."""
    texts = make_texts(6000)
    # From the start, copies come between the new texts. They are of texts from all over the input so far.
    write(
        login.folder / "a.jsonl", [copy for index, text in enumerate(texts) for copy in (text, texts[index * 3 // 4])]
    )
    return len(texts)


def count_unfinished_tasks_of_current_phase(login):
    names = login.jobs("--states=pending,running,completing", columns="%j")
    return names.count(names[0])


def stall_and_wake(login, waiting, reboot_later, fault="freeze"):
    """Cut off the node of the task that pauses. Once its successor has paused too, let the old task run to its end."""
    node = login.wait_for_pause(0)
    reboot_later.append(node)
    wait_for(lambda: count_unfinished_tasks_of_current_phase(login) == 1)  # No other task is to stall with it.
    login.cluster.control(fault, node)
    give_up_on(node, login)
    login.wait_for_pause(1)
    waiting.wait_to_say("was requeued")
    log = login.folder / re.search(r"was requeued.* Its log is (\S+)", waiting.said)[1]

    login.end_pause(0)
    for step in ("freeze", "plug", "thaw"):  # After either fault, all goes on except for SLURM's own processes.
        login.cluster.control(step, node)
    wait_for(lambda: "as this one had stalled" in log.read_text())
    login.end_pause(1)
    waiting.finish()


def test_a_stalled_node_that_wakes_during_dedups_ordering_changes_nothing(login, reboot_later):
    documents = write_texts_with_copies(login)
    job = (*DEDUP, "seq_len=1024", "shuffle_window=100")
    job += ("packer=best_fit", "packer._target_=tests.cluster.stages.PausingBestFit")
    stall_and_wake(login, login.start(*SLURM, *job, OUT, "resources.tasks=2"), reboot_later)
    login.assert_same_as_on_one_machine(*job)
    assert manifest_of(login.folder / "out")["splits"]["train"]["documents"] == documents


@pytest.mark.parametrize(
    ("operation", "occurrence"),
    [
        pytest.param(r"open .*-encode-1\..*\.read', 'w'", 3, id="encode"),  # It is about to record a block.
        pytest.param(r"rename .*-write-1\..*\.ids'", 2, id="write"),  # It is about to publish a shard.
        pytest.param(r"rename .*/manifest\.json'", 1, id="finish"),
    ],
)
def test_a_stalled_task_of_another_phase_changes_nothing(operation, occurrence, login, reboot_later):
    write_texts_with_copies(login)
    job = (*DEDUP, "shuffle=global")
    login.pause_before(operation, occurrence)
    waiting = login.start(*SLURM, *job, OUT, "resources.tasks=2", "resources.scratch=shared-scratch")
    stall_and_wake(login, waiting, reboot_later)
    login.assert_same_as_on_one_machine(*job)


def test_a_stalled_part_changes_nothing(login, reboot_later):
    write_texts_with_copies(login)
    job = (*PLAIN, "parts=2")
    login.pause_before(r"open .*-part-1\..*/journal', 'a'", 4)
    stall_and_wake(login, login.start(*SLURM, *job, OUT), reboot_later)
    login.assert_same_as_on_one_machine(*job)


@pytest.mark.parametrize("scratch", ["null", "/tmp/scratch"], ids=["shared disk", "own disk"])
def test_a_stalled_task_changes_nothing_in_a_bucket(scratch, login, bucket, reboot_later):
    """The old task has checked its lease, and its request to save a piece of the journal arrives after the takeover."""
    documents = write_texts_with_copies(login)
    login.pause_before(r"send .*PUT \S*/journal%40", 4)
    waiting = login.start(*SLURM, *DEDUP, f"output_dir={bucket}/out", f"resources.scratch={scratch}")
    stall_and_wake(login, waiting, reboot_later)
    login.start_program(sys.executable, "-m", "tests.cluster.bucket", "download", ".").finish()
    login.assert_same_as_on_one_machine(*DEDUP)
    assert manifest_of(login.folder / "out")["splits"]["train"]["documents"] == documents


def test_a_node_whose_cable_is_plugged_in_again_after_the_takeover_changes_nothing(login, reboot_later):
    write_texts_with_copies(login)
    login.pause_before(r"open .*/journal', 'a'", 4)
    waiting = login.start(*SLURM, *DEDUP, OUT)
    stall_and_wake(login, waiting, reboot_later, fault="unplug")
    assert re.search(r"1 running, 0 done; \d+%, [\d.]+k tokens read", waiting.said)
    login.assert_same_as_on_one_machine(*DEDUP)


def test_tasks_make_the_same_folders_at_once_where_no_such_file_is_cached(login):
    write(login.folder / "a.jsonl", make_texts(6000))
    job = ("source.path=a.jsonl", "sink.shard_tokens=200k", "shuffle=global")
    login.tokprep(*SLURM, *job, OUT, "resources.tasks=4")
    assert len(set(login.jobs(columns="%N"))) > 1
    login.assert_same_as_on_one_machine(*job)
