import os

from tests.support import build, texts_in, write
from tokprep import Job
from tokprep.runtime import Resources, resources
from tokprep.sources import Files
from tokprep.tokenization import Tokenizer


def test_workers_follow_the_allocation_and_are_shared_between_jobs(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(resources, "cgroup_limits", lambda *_: [32])
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert (Resources().worker_count, Resources(jobs=3).worker_count, Resources(jobs=99).worker_count) == (32, 10, 1)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert (Resources().worker_count, Resources(workers=9).worker_count) == (6, 9)


def test_cgroup_quotas_of_both_versions(tmp_path):
    write("v2/a/cpu.max", b"250000 100000\n")
    write("v2/a/b/cpu.max", b"max 100000\n")
    assert resources.cgroup_limits(write("member", b"0::/a/b\n"), tmp_path / "v2") == [3]
    write("v1/cpu,cpuacct/cpu.cfs_quota_us", b"400000\n")
    write("v1/cpu,cpuacct/cpu.cfs_period_us", b"100000\n")
    assert resources.cgroup_limits(write("member", b"3:memory:/x\n2:cpu,cpuacct:/x\n"), tmp_path / "v1") == [4]


def test_the_spool_can_sit_on_scratch_and_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("NODE", str(tmp_path))
    source, local = Files(path=write("a.jsonl", ["a"])), Resources(scratch="$NODE/scratch")
    Job(source=source, tokenizer=Tokenizer(name="bytes"), resources=local, output_dir="out").run()
    assert texts_in("out") == texts_in(build(source, "plain"))
    assert list((tmp_path / "scratch").iterdir()) == []


def test_memory_follows_the_allocation_and_is_shared_between_jobs(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert (Resources().memory_bytes, Resources(jobs=4).memory_bytes) == (100 << 20, 25 << 20)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert Resources().memory_bytes > 10**9
    assert resources.Slurm(mem_gb=1).memory_bytes == 10**9
