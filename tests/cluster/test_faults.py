"""Nodes that die or stall, and a file system that caches. Each output has the bytes that one machine gives."""

import re

import pytest

from tests.cluster.hosts import GATED, SLURM
from tests.support import make_texts, manifest_of, wait_for, write

OUT = "output_dir=out"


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


def test_a_stalled_node_that_wakes_during_dedups_ordering_changes_nothing(login, reboot_later):
    texts = make_texts(6000)
    # From the start, copies come between the new texts. They are of texts from all over the input so far.
    write(
        login.folder / "a.jsonl", [copy for index, text in enumerate(texts) for copy in (text, texts[index * 3 // 4])]
    )
    job = ("source.path=a.jsonl", "transform=[dedup]", "sink.shard_tokens=50k", "seq_len=1024", "shuffle_window=100")
    job += ("packer=best_fit", "packer._target_=tests.cluster.stages.PausingBestFit")
    waiting = login.start(*SLURM, *job, OUT, "resources.tasks=2")
    node = wait_for(login.wait_for_file("paused-0").read_text)
    (order_id,) = login.jobs("--name=out:order")
    reboot_later.append(node)
    login.cluster.control("freeze", node)
    give_up_on(node, login)
    login.wait_for_file("paused-1")

    (login.folder / "go-0").touch()
    login.cluster.control("thaw", node)
    (log,) = login.folder.glob(f"outputs/logs/*/.submitit/{order_id}/*.err")
    wait_for(lambda: "as this one had stalled" in log.read_text())
    (login.folder / "go-1").touch()
    waiting.finish()
    login.assert_same_as_on_one_machine(*job)
    assert manifest_of(login.folder / "out")["splits"]["train"]["documents"] == len(texts)


def test_tasks_make_the_same_folders_at_once_where_no_such_file_is_cached(login):
    write(login.folder / "a.jsonl", make_texts(6000))
    job = ("source.path=a.jsonl", "sink.shard_tokens=200k", "shuffle=global")
    login.tokprep(*SLURM, *job, OUT, "resources.tasks=4")
    assert len(set(login.jobs(columns="%N"))) > 1
    login.assert_same_as_on_one_machine(*job)
