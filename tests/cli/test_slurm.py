"""On a real one-node SLURM. Each output has the bytes of the same config run locally."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.gated import Gated
from tests.support import build, cli, command, contents, make_texts, wait_for, write
from tokprep.packers import BestFit
from tokprep.storage.file_names import natural_key

pytestmark = pytest.mark.skipif(
    not (os.environ.get("TOKPREP_TEST_SLURM") or os.environ.get("TOKPREP_FULL_TESTS")),
    reason='needs the test cluster: eval "$(tests/slurm-node.sh start)"',
)
SLURM = ("resources=slurm", "resources.partition=debug", "resources.cpus=1", "resources.mem_gb=1", "tokenizer=bytes")


def slurm(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()


def submitted():
    names = (path.parent.name for path in Path().glob("outputs/logs/*/.submitit/*/*_submitted.pkl"))
    return sorted(names, key=natural_key)


def start_gated_job(*arguments):
    source = ("source.path=a.jsonl", "source._target_=tests.gated.Gated", "resources.workers=2")
    line = command(*SLURM, *source, "sink.shard_tokens=20k", "output_dir=out", *arguments)
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def local(**settings):
    return contents(build(Gated(path="a.jsonl"), "local", shard_tokens=20_000, **settings))


def test_a_sweep_in_parts_is_as_few_arrays_as_slurm_allows_and_its_nodes_need_no_tokenizer_cache(tmp_path):
    for seed, lang in enumerate(["fr", "zh"]):
        write(f"{lang}.jsonl", make_texts(2000, seed))
    offline = f"hydra.launcher.setup=['export TOKPREP_CACHE={tmp_path}/unused HF_HUB_OFFLINE=1']"
    arguments = (*SLURM, "source.path=${lang}.jsonl", "lang=fr,zh", "parts=3", "output_dir=${lang}", offline, "-m")
    cli(*arguments)
    assert [name.partition("_")[2] for name in submitted()] == [*"0123", *"01"]  # the node has MaxArraySize=4
    assert len({name.partition("_")[0] for name in submitted()}) == 2
    assert not (tmp_path / "unused").exists()
    for lang in ("fr", "zh"):
        assert contents(lang) == contents(build(f"{lang}.jsonl", f"local-{lang}", lang=lang, parts=3))
    cli(*arguments)
    assert len(submitted()) == 6


def test_mistakes_show_before_anything_is_queued():
    assert "Nothing matches" in cli(*SLURM, "source.path=absent", ok=False).stderr
    assert "resources.partition" in cli(*SLURM, "resources.partition=absent", ok=False).stderr
    assert not [name for name in submitted() if name[0].isdigit()]


@pytest.mark.parametrize(
    "interruption", [("scancel", "--signal=USR2"), ("scontrol", "requeue")], ids=["timeout", "preempted"]
)
def test_a_requeued_task_resumes(interruption):
    write("a.jsonl", make_texts(6000))
    driver = start_gated_job()
    first = wait_for(lambda: next(Path().glob("out/train_000001.npy"), None))
    inode, (task,) = first.stat().st_ino, submitted()
    slurm(*interruption, task)
    wait_for(lambda: {"Restarts=1", "JobState=RUNNING"} <= set(slurm("scontrol", "show", "job", task)))
    Path("open").touch()
    said = driver.communicate(timeout=200)[0]
    assert driver.returncode == 0, said
    assert first.stat().st_ino == inode
    assert contents("out") == local()


def test_a_cancelled_part_is_reported_and_alone_submitted_again_and_the_submitter_may_die():
    write("a.jsonl", make_texts(6000))
    driver = start_gated_job("parts=2")
    wait_for(lambda: next(Path().glob("out/train_0000_000001.npy"), None))
    slurm("scancel", submitted()[0])
    said = driver.communicate(timeout=200)[0]
    assert driver.returncode and "part 0: SLURM job" in said and "CANCELLED" in said, said
    assert not Path("out/manifest.json").exists()

    driver = start_gated_job("parts=2")
    wait_for(lambda: len(submitted()) == 3)
    driver.kill()
    driver.communicate()
    Path("open").touch()
    wait_for(Path("out/manifest.json").exists)
    assert len(submitted()) == 3
    assert contents("out") == local(parts=2)


def test_a_task_that_is_still_queued_is_not_submitted_again_and_gets_its_cpus():
    write("a.jsonl", make_texts(50))
    held = ("resources.cpus=2", "+hydra.launcher.additional_parameters={hold:true}")
    driver = start_gated_job(*held)
    (task,) = wait_for(lambda: Path("out/.tokprep/submitted.json").exists() and submitted())
    again = (
        *SLURM,
        "source.path=a.jsonl",
        "source._target_=tests.gated.Gated",
        "sink.shard_tokens=20k",
        "output_dir=out",
    )
    assert "still running or queued" in cli(*again, ok=False).stdout
    assert "cancel them" in cli(*again, "overwrite=true", ok=False).stderr
    assert submitted() == [task]
    slurm("scontrol", "release", task)
    step = wait_for(
        lambda: subprocess.run(["scontrol", "show", "step", f"{task}.0"], capture_output=True).stdout.count(b"CPUs=2")
    )
    Path("open").touch()
    said = driver.communicate(timeout=200)[0]
    assert step and driver.returncode == 0, said
    assert (
        "--cpus-per-task=2 "
        in next(Path().glob(f"outputs/logs/*/.submitit/{task}/*.sh")).read_text().rpartition("srun")[2]
    )


def test_one_job_in_tasks_of_which_one_is_killed_and_the_submitter_too():
    write("a.jsonl", make_texts(6000))
    shaped = ("shuffle=global", "packer=best_fit", "seq_len=64", "val_fraction=0.1")
    driver = start_gated_job(*shaped, "resources.tasks=3")
    wait_for(lambda: len(submitted()) == 3 + 1 + 3 + 1 and len(list(Path().glob("outputs/logs/*/*/outcome.json"))) == 2)
    (stalled,) = wait_for(
        lambda: (
            len(found := slurm("squeue", "-h", "-r", "-t", "R", "-j", submitted()[0].partition("_")[0], "-o", "%i"))
            == 1
            and found
        )
    )
    slurm("scancel", "--signal=KILL", stalled)
    said = driver.communicate(timeout=200)[0]
    assert driver.returncode and f"SLURM job {stalled} ended" in said and not Path("out/index").exists(), said
    kept = {path: path.stat().st_mtime_ns for path in Path("out/.tokprep/store-0").glob("*/*")}

    driver = start_gated_job(*shaped, "resources.tasks=2")
    wait_for(lambda: len(submitted()) == 8 + 2 + 1 + 2 + 1)
    assert "They go on" in "".join(driver.stdout.readline() for _ in range(2))
    driver.kill()
    driver.communicate()
    assert len(kept) > 20 and kept == {path: path.stat().st_mtime_ns for path in kept}
    Path("open").touch()
    wait_for(Path("out/manifest.json").exists)
    assert contents("out") == local(shuffle="global", packer=BestFit(), seq_len=64, val_fraction=0.1)
    assert not Path("out/.tokprep/store-0").exists()
