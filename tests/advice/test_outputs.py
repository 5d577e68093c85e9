"""Advice that takes several steps: about an output that exists, an earlier output, or files to change."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas

from tests.advice.inputs import CHAT, FILES, MIX, TEXTS
from tests.advice.terminal import Case, advised, arguments, follows
from tests.chat.talk import records, reply, user
from tests.interrupting import tasks_of
from tests.release import snapshots
from tests.support import auto, ids_in, texts_in, write
from tokprep import Job

# Inputs and names


@follows("save it again with to_json")
def test_a_data_frame_is_saved_again(says, terminal):
    message = terminal.provoke("source.path=pandas.json", says)
    call = re.search(r"to_json\(.*\)", message)[0]
    write("pandas.json", eval(f"frame.{call}", {"frame": pandas.read_json("pandas.json")}).encode())
    terminal.succeed("source.path=pandas.json")
    assert texts_in("out") == ["Ebb."]


@follows("would get the same output name")
def test_one_of_two_files_is_renamed(says, terminal):
    write("d/a.parquet", FILES["a.parquet"])
    terminal.provoke("source.path=d per_file=true", says)
    Path("d/a.parquet").rename("d/b.parquet")
    terminal.succeed("source.path=d per_file=true")


@follows("names files. Use only letters")
def test_a_source_of_a_mix_is_renamed(says, terminal):
    command = "-source.path source=mix 'source.sources={NAME:{path:a.jsonl}}' val_per_source=true val_fraction=0.2"
    terminal.provoke(command.replace("NAME", "web/en"), says)
    terminal.succeed(command.replace("NAME", "Web_en-2"))


@follows("To see what is wrong with them")
def test_the_damage_is_shown(says, terminal):
    command = "source.path=all_broken.jsonl source.on_error=skip"
    message = terminal.provoke(command, says)
    terminal.provoke(f"{command} {advised(message, 'source.on_error')}", "all_broken.jsonl, line 1: broken JSON")


@follows("their fields combine into over")
def test_a_benchmark_with_too_many_fields(says, terminal):
    item = {f"f{number}": "word" for number in range(400)} | {"f0": "name the longest river of the old world"}
    command = (
        f"transform=[decontaminate] transform.decontaminate.path={write('items.jsonl', [item])} "
        f"transform.decontaminate.text_key=[{','.join(item)}]"
    )
    terminal.follow(Case(command, says, "transform.decontaminate.join | transform.decontaminate.text_key=[f0,f1]"))


@follows("this output was begun without one")
def test_a_late_loss_mask_is_kept_or_dropped(says, terminal):
    """Only the start of a file is searched for masks when an output is begun."""
    masked = {"input_ids": [3, 4, 256], "labels": [-100, 4, 256]}
    command = f"source=tokens source.path={write('late.jsonl', [{'input_ids': [1] * 999 + [256]}] * 2000 + [masked])}"
    terminal.follow(Case(command, says, "source.train_on"))
    message = terminal.provoke(f"{command} overwrite=true", says)
    write("late.jsonl", [{"input_ids": [1, 2, 256], "labels": [1, 2, 256]}, masked])
    terminal.succeed(f"{command} {advised(message, 'overwrite')}", without=says)
    assert list(Path("out/train_000000.mask").read_bytes()) == [1, 1, 1, 0, 1, 1]


# Limits


@follows("raise val_fraction and add overwrite=true")
def test_a_short_validation_set_is_filled(says, terminal):
    terminal.follow(Case("val_tokens=3000 val_fraction=0.1", says, "val_fraction=0.6 overwrite"))
    assert len(ids_in("out", "val")) == 3000


@follows("To go on, allow repeats with")
def test_a_source_that_runs_out_is_repeated_or_gets_less_weight(says, terminal):
    command = f"{MIX} max_tokens=9000"
    terminal.succeed(f"{command} {advised(terminal.provoke(command, says), 'source.sources.b.max_epochs')}")
    shutil.rmtree("out")
    message = terminal.provoke(command, says)
    terminal.succeed(f"{command.replace('b.jsonl', 'b.jsonl,weight:0.01')} {advised(message, 'overwrite')}")


@follows("lower max_tokens and set grow=true")
def test_a_grown_mix_that_runs_out_comes_down_again(says, terminal):
    write("e/0.jsonl", FILES["b.jsonl"])
    write("e/1.jsonl", TEXTS)
    command = "-source.path source=mix 'source.sources={a:{path:[a.jsonl,d/a.jsonl]},b:{path:e}}' parts=2"
    message = terminal.provoke(f"{command} max_tokens=30k", says)
    terminal.succeed(f"{command} max_tokens=1000 {advised(message, 'grow')}")
    assert len(ids_in("out")) == 1000


@follows("Remove the surplus with grow=true")
def test_an_unfinished_output_is_cut_back(says, terminal):
    command = f"{MIX} sink.shard_tokens=100"
    terminal.provoke(f"{command} max_tokens=9000", "runs out")
    message = terminal.provoke(f"{command} max_tokens=150", says)
    terminal.succeed(f"{command} max_tokens=150 {advised(message, 'grow')}")
    assert len(ids_in("out")) == 150


@follows("For modded-nanogpt, build with")
def test_modded_nanogpt_gets_enough_validation_tokens(says, terminal, gpt2_folder):
    documents = np.random.default_rng(0).integers(0, 50_000, (1300, 10_000), np.uint16)
    documents[:, -1] = auto(gpt2_folder).eos_token_id
    np.save("ids.npy", documents.ravel())
    command = f"source=tokens source.path=ids.npy tokenizer.name={gpt2_folder} sink=llmc val_fraction=0.9 val_tokens=1M"
    terminal.follow(Case(command, says, "val_tokens"))


@follows("Add a meta.pkl with")
def test_nanogpt_gets_a_vocabulary_size_that_holds_every_id(says, terminal, gpt2_folder):
    """nanoGPT is no package that could be run here. It makes an embedding with `vocab_size` rows."""
    extra_tokens = [f"<{number}>" for number in range(60)]
    write("extra.jsonl", ["".join(extra_tokens)])
    tokenizer = f"tokenizer.name={gpt2_folder} 'tokenizer.extra_tokens=[{','.join(extra_tokens)}]'"
    message = terminal.provoke(f"source.path=extra.jsonl sink=nanogpt {tokenizer}", says)
    assert advised(message, "vocab_size") == f"vocab_size={np.fromfile('out/train.bin', '<u2').max() + 1}"


# An output that is there already


@follows("each part would erase the others")
def test_the_folder_is_removed_before_the_parts_run(says, terminal):
    terminal.succeed("")
    command = "source.path=[a.jsonl,b.jsonl] parts=2"
    terminal.provoke(f"{command} part=0 overwrite=true", says)
    shutil.rmtree("out")
    terminal.succeed(f"{command} part=0")
    terminal.succeed(f"{command} part=1", without="Still missing")


@follows("holds other splits too")
def test_an_output_of_format_1_loses_its_other_splits(says, terminal):
    write("splits/train.jsonl", ["Ebb."])
    write("splits/test.jsonl", ["Flood."])
    terminal.succeed("source.path=splits source.split=null")
    plan_file = Path("out/.tokprep/plan.json")  # Format 1 read every file, whatever source.split said.
    plan = json.loads(plan_file.read_bytes())
    del plan["identity"]["source.split"]
    plan["format_version"] = 1
    plan["config"]["source"]["split"] = "train"
    plan_file.write_text(json.dumps(plan))
    Path("out/manifest.json").unlink()
    message = terminal.provoke("source.path=splits", says)
    terminal.succeed(f"source.path=splits {advised(message, 'overwrite')}", without=says)
    assert texts_in("out") == ["Ebb."]


@follows("This output was begun by a release in which")
def test_an_output_of_format_2_is_decontaminated_again(says, terminal):
    with snapshots.restored(snapshots.FIXTURES / "begun_in_format_2/decontaminate.tar.xz") as folder:
        command = (
            f"source.path=[{folder}/data/a.jsonl,{folder}/data/b.jsonl,{folder}/data/quoting.jsonl] "
            f"source.on_error=skip sink.shard_tokens=128 output_dir={folder}/out transform=[decontaminate] "
            f"transform.decontaminate.path={folder}/data/quiz.jsonl transform.decontaminate.text_key=[question,choices]"
        )
        message = terminal.provoke(command, says)
        assert "lake of Peru" in " ".join(texts_in(folder / "out"))
        terminal.succeed(f"{command} {advised(message, 'overwrite')}", without=says)
        assert "lake of Peru" not in " ".join(texts_in(folder / "out"))


@follows("Restore the input, or start again")
def test_a_shard_that_cannot_be_repaired(says, terminal):
    command = "source.path=titled.jsonl transform=[sign] transform.sign._target_=tests.advice.stages.sign"
    write("signature.txt", b" Ann")
    terminal.succeed(command)
    for signature, keys in {" Ann": "", " Bob": "overwrite"}.items():
        Path("out/train_000000.npy").unlink()
        write("signature.txt", b" Bob")
        message = terminal.provoke(command, says)
        write("signature.txt", signature.encode())
        terminal.succeed(f"{command} {advised(message, keys)}")
        assert texts_in("out") == [f"Ebb.{signature}"]


@follows("or else its input has changed")
def test_conversations_of_format_2_that_cannot_be_repaired(says, terminal):
    """That release trained a reply whatever its flag `loss` said, so it made the same shard of both inputs."""

    def write_conversation(loss):
        write("chat.jsonl", records([[user("a"), reply("b", loss=loss), user("c"), reply("d", loss=1)]]))

    def lose_the_shard():
        write_conversation(loss=0)
        Path("out/train_000000.npy").unlink()

    write_conversation(loss=1)
    terminal.follow(Case(CHAT, says, "overwrite", built=CHAT, then=lose_the_shard, format_version=2))


@follows("was deleted or cut short. Start again")
def test_a_lost_log_of_duplicates(says, terminal):
    command = "source.path=[a.jsonl,d/a.jsonl,b.jsonl] transform=[dedup]"
    terminal.succeed(command)
    for path in [Path("out/removed.log"), *Path("out/.tokprep").rglob("*.list")]:
        path.unlink()
    message = terminal.provoke(command, says)
    terminal.succeed(f"{command} {advised(message, 'overwrite')}")


@follows("Start again with overwrite=true")
def test_a_lost_block(says, terminal):
    encode, order, *_ = tasks_of(Job.from_overrides(arguments("shuffle=global")), 2)
    encode()
    order()
    max(Path("out/.tokprep").glob("store-0/*/*"), key=lambda path: path.stat().st_size).unlink()
    message = terminal.provoke("shuffle=global", f"was deleted or cut short. {says}")
    terminal.succeed(f"shuffle=global {advised(message, 'overwrite')}")
    assert sorted(texts_in("out")) == sorted(TEXTS)


# Earlier outputs


@follows("names no outputs")
def test_after_names_one_output_or_several(says, terminal):
    for folder, documents in {"outputs/a": 10, "a": 20, "b": 30}.items():
        terminal.succeed(f"output_dir={folder} max_docs={documents}")
    one, several = re.search(r"like (\S+), or (\S+)\.", terminal.provoke("after=[null]", says)).groups()
    terminal.succeed(one)
    assert texts_in("out") == TEXTS[10:]
    terminal.succeed(f"{several} overwrite=true")
    assert texts_in("out") == TEXTS[30:]


@follows("Add that to after=[...]")
def test_after_names_every_earlier_phase(says, terminal):
    terminal.succeed("output_dir=first max_docs=10")
    terminal.succeed("output_dir=second max_docs=20 after=first")
    forgotten = re.search(r"came after (\S+),", terminal.provoke("after=second output_dir=third", says))[1]
    terminal.succeed(f"after=[second,{forgotten}]", without=says)
    assert texts_in("out") == TEXTS[20:]


@follows("and name that copy in after")
def test_after_names_a_copy_of_an_output_of_format_1(says, terminal, wide):
    with patch("tokprep.output.compat.FORMAT_VERSION", 1):
        terminal.succeed(f"output_dir=first max_docs=10 tokenizer.name={wide}")
    message = terminal.provoke("after=first", says)
    terminal.succeed(f"-source.path -tokenizer {advised(message, 'reproduce')} output_dir=copy")
    terminal.succeed("after=copy")
    assert texts_in("out") == TEXTS[10:]


@follows("made with code that is not tokprep's")
def test_the_code_of_a_reproduced_output_is_trusted(says, terminal):
    terminal.succeed("output_dir=first transform=[shout] transform.shout._target_=tests.advice.stages.shout")
    message = terminal.provoke("-source.path -tokenizer reproduce=first", says)
    trust = re.search(r"If you trust it, add (\S+)\.$", message)[1]
    terminal.succeed(f"-source.path -tokenizer reproduce=first {trust}")
    assert texts_in("out") == [text.upper() for text in TEXTS]


@follows("No source can read its format")
def test_text_is_built_so_that_a_later_job_can_read_it(says, terminal):
    terminal.succeed("output_dir=first sink=text")
    message = terminal.provoke("source=tokens source.path=first", says)
    terminal.succeed(f"output_dir=second {advised(message, 'sink')}")
    terminal.succeed("source.path=second")
    assert texts_in("out") == TEXTS


@follows("or from an output with packer=concat")
def test_documents_stay_whole_if_the_earlier_output_is_concatenated(says, terminal):
    terminal.succeed("output_dir=first packer=best_fit seq_len=64")
    message = terminal.provoke("source=tokens source.path=first output_dir=pieces", says)
    terminal.succeed(f"output_dir=second {advised(message, 'packer')} seq_len=64")
    terminal.succeed("source=tokens source.path=second", without=says)
    assert texts_in("out")[:50] == TEXTS[:50]
