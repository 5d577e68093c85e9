"""Submitting to SLURM and waiting for it, on three nodes with a network file system."""

import json
import re
import sys

import pytest

from tests.cluster.hosts import GATED, SLURM, Login
from tests.support import ROOT, make_texts, wait_for, write

OUT = "output_dir=out"
HELD = "+hydra.launcher.additional_parameters={hold:true}"
SHAPED = ("shuffle=global", "packer=best_fit", "seq_len=64", "val_fraction=0.1")


@pytest.fixture
def corpus(login):
    write(login.folder / "a.jsonl", make_texts(6000))


def test_a_sweep_in_parts_is_as_few_arrays_as_slurm_allows_and_its_nodes_need_no_tokenizer_cache(login):
    for seed, lang in enumerate(["fr", "zh"]):
        write(login.folder / f"{lang}.jsonl", make_texts(2000, seed))
    job = ("source.path=${lang}.jsonl", "parts=3")
    unused_cache = f"hydra.launcher.setup=['export TOKPREP_CACHE={login.working_folder}/unused']"
    sweep = (*SLURM, *job, "lang=fr,zh", "output_dir=${lang}", unused_cache, "-m")
    login.tokprep(*sweep)
    # The cluster has MaxArraySize=4.
    assert login.jobs(columns="%K %j") == [*(f"{index} fr,zh:build" for index in range(4)), "0 zh:build", "1 zh:build"]
    assert not (login.folder / "unused").exists()
    for lang in ("fr", "zh"):
        login.assert_same_as_on_one_machine(*job, f"lang={lang}", output=lang)
    login.tokprep(*sweep)
    assert len(login.jobs()) == 6


def test_mistakes_show_before_anything_is_queued(login):
    assert "Nothing matches" in login.tokprep(*SLURM, "source.path=absent", ok=False)
    assert "resources.partition" in login.tokprep(*SLURM, "resources.partition=absent", ok=False)
    assert not login.jobs()


def test_a_task_that_runs_out_of_time_or_is_preempted_is_requeued_and_resumes(login, corpus):
    """The cluster has JobRequeue=0, so this works only for a job that was submitted with `--requeue`."""
    waiting = login.start(*SLURM, *GATED, OUT)
    first_shard = login.wait_for_file("out/train_000001.npy")
    inode = first_shard.stat().st_ino
    (job_id,) = login.jobs()

    login.run("scancel", "--signal=USR2", job_id)  # SLURM's warning that the time is nearly up.
    waiting.wait_to_say("(1 time so far)")
    log = login.folder / re.search(r"was requeued.* Its log is (\S+)", waiting.said)[1]
    wait_for(lambda: "Going on with out after" in log.read_text())

    (node,) = login.jobs(columns="%N")
    login.run("sbatch", "--chdir=/srv", "--partition=urgent", f"--nodelist={node}", "--cpus-per-task=2", "--wrap=true")
    waiting.wait_to_say("(2 times so far)")
    login.open_the_gate()
    waiting.finish()
    assert first_shard.stat().st_ino == inode
    login.assert_same_as_on_one_machine(*GATED)


def test_a_large_job_is_warned_of_and_its_ordering_resumes_a_global_shuffle_after_the_time_limit(login, corpus):
    job = ("source.path=a.jsonl", "sink.shard_tokens=200k", "shuffle=global")
    # There are 19 blocks. A task that read them all again would pause again.
    login.pause_before(r"open .*-part-0\..*/store-0/\w\w/\w{16}', 'r'", 14)
    waiting = login.start(*SLURM, *job, OUT, "resources.tasks=2", "resources._target_=tests.cluster.stages.AsIfLarge")
    login.wait_for_pause(0)
    assert "warning: One task has to order about" in waiting.said.partition("Launched")[0]
    login.run("scancel", "--signal=USR2", *login.jobs("--name=out:order"))
    login.end_pause(1)
    assert "was requeued" in waiting.finish()
    assert not (login.folder / "paused-1").exists()
    login.assert_same_as_on_one_machine(*job)


def test_the_warning_signal_during_start_up_requeues_just_that_task(login, corpus):
    # Python imports this before anything else. In the last element of the array, it makes start-up last.
    slow_start = """
import os, time
if os.environ["SLURM_ARRAY_TASK_ID"] == "1" and "SLURM_RESTART_COUNT" not in os.environ:
    open("starting", "w").close()
    time.sleep(200)
"""
    write(login.folder / "slow/sitecustomize.py", slow_start.encode())
    setup = f"hydra.launcher.setup=['export PYTHONPATH={login.working_folder}/slow:{ROOT}']"
    waiting = login.start(*SLURM, *GATED, OUT, "parts=2", setup)
    login.wait_for_file("starting")
    login.run("scancel", "--signal=USR2", login.jobs()[1])
    waiting.wait_to_say("was requeued")
    login.open_the_gate()
    assert re.findall(r"part (\d): SLURM job \S+ was requeued", waiting.finish()) == ["1"]
    login.assert_same_as_on_one_machine(*GATED, "parts=2")


def test_a_cancelled_part_is_reported_and_alone_submitted_again_and_the_command_may_die(login, corpus):
    waiting = login.start(*SLURM, *GATED, OUT, "parts=2")
    login.wait_for_file("out/train_0000_000001.npy")
    first_part = login.jobs()[0]
    login.run("scancel", first_part)
    said = waiting.finish(ok=False)
    log = re.search(rf"error: out, part 0: SLURM job {first_part} ended as CANCELLED.* Its log is (\S+)", said)[1]
    assert "CANCELLED" in (login.folder / log).read_text()
    assert not (login.folder / "out/manifest.json").exists()

    waiting = login.start(*SLURM, *GATED, OUT, "parts=2")
    waiting.wait_to_say("Launched 1 task ")
    waiting.signal("KILL")
    login.open_the_gate()
    login.wait_for_file("out/manifest.json")
    assert len(login.jobs()) == 3
    login.assert_same_as_on_one_machine(*GATED, "parts=2")


def test_one_job_in_tasks_of_which_one_is_killed(login, corpus):
    waiting = login.start(*SLURM, *GATED, *SHAPED, OUT, "resources.tasks=3")
    waiting.wait_to_say("out: encode (1/4), 0 queued, 1 running, 2 done")
    assert login.jobs(columns="%j") == ["out:encode"] * 3 + ["out:order"] + ["out:write"] * 3 + ["out:finish"]
    (stalled,) = login.jobs("--states=running")
    login.run("scancel", "--signal=KILL", stalled)
    said = waiting.finish(ok=False)
    assert f"SLURM job {stalled} ended" in said
    assert said.count("error: out, ") == 1  # The later phases are cancelled without a word each.
    blocks = login.folder / "out/.tokprep/store-0"
    kept = {path: path.stat().st_mtime_ns for path in blocks.glob("*/*")}

    waiting = login.start(*SLURM, *GATED, *SHAPED, OUT, "resources.tasks=2")
    waiting.wait_to_say("out: encode (1/4), 0 queued, 1 running, 1 done")
    waiting.signal("KILL")
    assert len(kept) > 20
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    login.open_the_gate()
    login.wait_for_file("out/manifest.json")
    login.assert_same_as_on_one_machine(*GATED, *SHAPED)
    assert not blocks.exists()


def test_the_same_command_twice_at_once_submits_one_chain_and_both_wait_for_it(login, corpus):
    commands = [login.start(*SLURM, *GATED, OUT, "resources.tasks=2") for _ in range(2)]
    for command in commands:
        command.wait_to_say("scancel")
    login.open_the_gate()
    said = [command.finish() for command in commands]
    assert sorted("Joining the wait for 6 tasks" in text for text in said) == [False, True]
    assert all("Finished in" in text for text in said)
    assert len(login.jobs()) == 2 + 1 + 2 + 1
    login.assert_same_as_on_one_machine(*GATED)


def test_after_ctrl_c_the_task_goes_on_and_inspect_and_the_same_command_know_of_it(login, corpus):
    waiting = login.start(*SLURM, *GATED, OUT, "resources.cpus=2", HELD)
    waiting.wait_to_say("out: build, 1 queued, 0 running, 0 done; SLURM's reason: JobHeldUser")
    (job_id,) = login.jobs()
    waiting.signal("INT")
    last_lines = waiting.finish(ok=False).splitlines()[-2:]
    assert "the tasks go on" in last_lines[0]
    assert last_lines[1].endswith(f"scancel {job_id}")

    inspected = login.tokprep("action=inspect", OUT)
    assert "it is being built" in inspected
    assert "build, 1 queued, 0 running, 0 done" in inspected
    assert f"scancel {job_id}" in inspected
    assert "cancel them" in login.tokprep(*SLURM, *GATED, OUT, "overwrite=true", ok=False)

    waiting = login.start(*SLURM, *GATED, OUT)
    waiting.wait_to_say(f"Joining the wait for 1 task of an earlier command (SLURM job ids: build {job_id})")
    login.run("scontrol", "release", job_id)
    login.wait_for_file("out/train_000001.npy")
    assert "CPUs=2" in login.run("scontrol", "show", "step", f"{job_id}.0")
    login.open_the_gate()
    waiting.finish()
    assert login.jobs() == [job_id]


def test_a_task_that_the_first_release_has_submitted_is_waited_for(login, corpus):
    waiting = login.start(*SLURM, *GATED, OUT, HELD)
    waiting.wait_to_say("scancel")
    waiting.signal("KILL")
    (job_id,) = login.jobs()
    (login.folder / "out/.tokprep/launches.json").unlink()
    (login.folder / "out/.tokprep/submitted.json").write_text(json.dumps({"999999": 0, job_id: 0}))

    waiting = login.start(*SLURM, *GATED, OUT)
    waiting.wait_to_say("Joining the wait for 1 task ")
    login.open_the_gate()
    login.run("scontrol", "release", job_id)
    assert "Finished in" in waiting.finish()
    assert login.jobs() == [job_id]


def test_a_job_in_a_hidden_partition_is_seen(login):
    # SLURM hides nothing from root. This user keeps root's right to read files, and so can run this checkout.
    user = ("setpriv", "--reuid=nobody", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
    job_id = login.run(*user, "sbatch", "--parsable", "--hold", "--partition=hidden", "--wrap=true")
    assert not login.run(*user, "squeue", "--me", "--noheader")
    program = f"from tokprep.runtime import slurm_queue; print(slurm_queue.jobs()['{job_id}'].state)"
    variables = ("SQUEUE_PARTITION=main", f"PYTHONPATH={ROOT}")
    assert login.run(*user, "env", *variables, sys.executable, "-c", program) == "PENDING"
    login.run("scancel", job_id)


@pytest.mark.parametrize(
    ("what", "setting"), [("input", "source.path=/tmp/a.jsonl"), ("output", "output_dir=/tmp/out")]
)
def test_an_input_or_output_that_the_nodes_cannot_see(what, setting, login):
    write(login.root / "tmp/a.jsonl", ["hello"])
    write(login.folder / "a.jsonl", ["hello"])
    before, _, after = login.tokprep(*SLURM, "source.path=a.jsonl", OUT, setting, ok=False).partition("Launched")
    assert re.search(rf"warning: The {what}, /tmp/\S+, lies in /tmp", before)
    assert re.search(rf"The node n\d cannot see the {what}, /tmp/\S+ It has to be on a shared file system", after)


def test_a_working_folder_that_the_nodes_cannot_see(login):
    source = f"source.path={login.working_folder}/a.jsonl"
    write(login.folder / "a.jsonl", ["hello"])
    private = Login(login.cluster, "/tmp/private")
    said = private.tokprep(*SLURM, source, f"output_dir={login.working_folder}/out", ok=False)
    before, _, after = said.partition("Launched")
    assert "warning: The working folder, /tmp/private, lies in /tmp" in before
    assert "The working folder has to be on a shared file system" in after
