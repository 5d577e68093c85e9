"""Advice that needs the command line itself: actions, flags, sweeps and variables."""

import re
from pathlib import Path

from tests.advice.inputs import TEXTS
from tests.advice.terminal import Case, advised, arguments, follows
from tests.support import contents, manifest_of, texts_in, write
from tokprep import Job
from tokprep.cli.help import help_text


@follows("Run a job for each combination")
def test_the_sweep_of_the_help(says, shell):
    example = re.search(rf"{says}.*? as in\s+(\S+)\.", help_text(), re.DOTALL)[1]
    shell.succeed(f"-output_dir label=swept {example} -m")
    assert sorted(manifest_of(folder)["seq_len"] for folder in Path("outputs").glob("swept-*")) == [512, 1024]


@follows("would share the folder")
def test_each_job_of_a_sweep_gets_a_folder(says, shell):
    shell.follow(Case("seq_len=8,16 -m", says, "-output_dir | output_dir"))
    assert [manifest_of(f"out/{length}")["seq_len"] for length in (8, 16)] == [8, 16]


@follows("describes an output. To build that again")
def test_an_outputs_config_is_reproduced(says, terminal, shell):
    terminal.succeed("output_dir=first")
    message = shell.provoke("--config-path=first", says)
    shell.succeed(f"-source.path -tokenizer {advised(message, 'reproduce')}")
    assert texts_in("out") == TEXTS


@follows("is not set. Add")
def test_a_key_of_the_command_line_gets_a_value(says, shell):
    shell.follow(Case("action=???", says, "action", fill=("...", "build")))


@follows("There is no text to search for")
def test_a_search_gets_its_text(says, terminal, shell):
    terminal.succeed(f"source.path={write('words.jsonl', ['Here are some words to find.'])}")
    message = shell.provoke("action=search", says)
    assert "to find" in shell.succeed(advised(message, "action text"))


@follows("set PYTHONFAULTHANDLER=1")
def test_the_place_of_a_crash_is_shown(says, shell, monkeypatch):
    monkeypatch.delenv("PYTHONFAULTHANDLER", raising=False)
    command = "transform=[crash] transform.crash._target_=tests.advice.stages.crash"
    message = shell.provoke(command, says)
    assert "stages.py" not in message
    monkeypatch.setenv(*advised(message, "PYTHONFAULTHANDLER").split("="))
    assert re.search(r'stages\.py", line \d+ in crash', shell.provoke(command, says))


# A very large job is warned. Here, any job counts as very large.


def warnings_of_plan(command):
    return " ".join(Job.from_overrides(arguments(command)).plan().sources[0].warnings)


@follows("shuffle=global will open and read")
def test_a_window_needs_fewer_reads(says, terminal, shrink):
    shrink(many_reads=0)
    message = warnings_of_plan("shuffle=global")
    assert says in message
    assert says not in warnings_of_plan(advised(message, "shuffle"))
    terminal.succeed(advised(message, "shuffle"))


@follows("Use resources.tasks, which needs far fewer")
def test_tasks_shuffle_in_place_of_one_process(says, shell, shrink):
    """The reads themselves are counted in tests/building/test_scale.py."""
    shrink(many_reads=0)
    assert says in warnings_of_plan("shuffle=global")
    shell.succeed("shuffle=global resources=parallel resources.tasks=2")


@follows("use parts instead of resources.tasks")
def test_parts_need_no_ordering_task(says, shell, shrink):
    shrink(many_documents=0)
    command = "source.path=[a.jsonl,b.jsonl] resources=parallel"
    assert says in warnings_of_plan(f"{command} resources.tasks=2")
    assert says not in warnings_of_plan(f"{command} parts=2")
    shell.succeed(f"{command} parts=2")


@follows("of resources.scratch on a local SSD")
def test_dedup_gets_a_scratch_folder(says, terminal, shrink):
    shrink(many_dedup_keys=0)
    assert says in warnings_of_plan("transform=[dedup]")
    terminal.succeed("transform=[dedup] resources.scratch=ssd")


# A damaged file is found with action=verify, whose own advice then repairs it.


def assert_verify_leads_to_a_repair(shell, says, *, build, damaged_file, damage, command):
    shell.succeed(build)
    intact = contents("out")
    write(f"out/{damaged_file}", damage(intact[damaged_file]))
    message = shell.provoke(command, says)
    verdict = shell.provoke(advised(message, "action"), "Delete the bad files and run the build command")
    bad_files = re.search(r"has bad files: (.*?)\. Delete", verdict)[1].split(", ")
    assert bad_files == [damaged_file]
    Path("out", damaged_file).unlink()
    shell.succeed(build)
    assert contents("out") == intact
    shell.succeed(command)


def zeroed(content):
    return bytes(len(content))


def with_shorter_rows(content):
    """Blank the first id of each row of JSON lines, so that the file keeps its size."""
    return re.sub(rb"\[\d+,", lambda match: b"[".ljust(len(match[0])), content)


@follows("is damaged. Find the bad file with")
def test_inspect_meets_a_damaged_shard(says, shell):
    assert_verify_leads_to_a_repair(
        shell, says, build="sink=jsonl", damaged_file="train_000000.jsonl", damage=zeroed, command="action=inspect"
    )


@follows("or its index is damaged")
def test_search_meets_a_damaged_shard(says, shell):
    search = "action=search text=river"
    assert_verify_leads_to_a_repair(
        shell, says, build="sink=jsonl", damaged_file="train_000000.jsonl", damage=zeroed, command=search
    )


@follows("is damaged. Find the bad files with")
def test_inspect_meets_damaged_kept_fields(says, shell):
    kept = "index/train_000000.kept"
    assert_verify_leads_to_a_repair(
        shell, says, build="source.keep=[id]", damaged_file=kept, damage=zeroed, command="action=inspect"
    )


@follows("has too few ids")
def test_a_later_job_meets_a_shard_with_too_few_ids(says, shell):
    later = "source=tokens source.path=out output_dir=later"
    assert_verify_leads_to_a_repair(
        shell, says, build="sink=jsonl", damaged_file="train_000000.jsonl", damage=with_shorter_rows, command=later
    )
