"""Compare the experiments and `TokenDataset` with the scripts that they replace.

These cases run only with `--scripts`. Where a script reads a Hub data set, both sides get local Parquet files instead.
"""

import json
import runpy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from bench import GPT2
from corpus import write_jsonl
from measuring import CORES, call, report_ratio, run, time_in_turn, tokprep

FILES = 5  # How many of the eight English files are used. They have over 100 MB.
DCLM_SHARD_TOKENS = 20_000_000
DATASET_ROWS = 64_000


@dataclass(kw_only=True)
class Comparison:
    """An experiment and a script that do the same work."""

    experiment: str
    overrides: list[str]
    script: str  # Its file name.
    replacements: dict[str, str]  # The changes to its text, such as to its hard-coded paths.
    script_arguments: list[str] = field(default_factory=list)
    check: Callable[[Path, Path], str]  # It gets our output and the script's folder, and says in what way they agree.


def compare_with_scripts(bench):
    """Time each experiment against its script, and check that their results agree."""
    if not bench.options.scripts:
        return
    for make_comparison in (_dclm, _k2, _olmo, _oscar):
        comparison = make_comparison(bench)
        script = _find_script(bench, comparison.script)
        replacements = json.dumps(comparison.replacements)
        commands = {
            "tokprep": tokprep(f"experiment={comparison.experiment}", *comparison.overrides),
            "script": call("peers.py", "script", script, replacements, *comparison.script_arguments),
        }
        run(commands["tokprep"], bench.work / "tokprep")  # This fills the tokenizer cache.
        env = {"HF_DATASETS_CACHE": "cache", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        seconds = time_in_turn(commands, bench.work, bench.options.slow_repeats, env=env)
        agreement = comparison.check(bench.work / "tokprep/out", bench.work / "script")
        report_ratio(f"{comparison.experiment} ({agreement})", seconds, "script", "tokprep")


def compare_dataset(bench):
    """Time `TokenDataset` against a script's class, each in a `DataLoader` that takes random rows."""
    if not bench.options.scripts:
        return
    import torch
    from torch.utils.data import DataLoader

    from tokprep import TokenDataset

    def seconds_to_load(dataset, rows):
        started = time.perf_counter()
        for _ in DataLoader(dataset, batch_size=32, sampler=rows):
            pass
        return time.perf_counter() - started

    path = _olmo_tokens(bench) / "wiki_train.npy"
    script = bench.work / "script.py"
    script.write_text(_find_script(bench, "dolma_sample_load.py").read_text().partition("\n")[2])
    their_class = runpy.run_path(str(script))["MemmapTokenDataset"]
    torch.set_num_threads(1)
    for seq_len in (128, 2048):
        theirs = their_class(str(path), seq_len)
        ours = TokenDataset(path, seq_len, dtype="uint32")
        assert torch.equal(theirs[7].long(), ours[7]["input_ids"])
        rows = np.random.default_rng(0).integers(len(theirs), size=DATASET_ROWS).tolist()
        ratio = statistics.median(seconds_to_load(theirs, rows) / seconds_to_load(ours, rows) for _ in range(7))
        print(f"TokenDataset, seq_len={seq_len}: {ratio:.2f} times the script's rows a second", flush=True)


def _find_script(bench, name):
    """Return the file under `--scripts` that has this name on its first line."""
    return next(path.resolve() for path in bench.options.scripts.iterdir() if path.read_text().startswith(name))


def _english(bench):
    return bench.corpus.texts_by_file()[:FILES]


def _dclm(bench):
    def write_files(folder):
        for number, texts in enumerate(_english(bench)):
            pq.write_table(pa.table({"text": texts}), folder / f"train-{number}.parquet", row_group_size=1000)

    def check(ours, theirs):
        for name in ("train_000000.npy", "train_000001.npy"):
            assert (ours / name).read_bytes() == (theirs / "out" / name).read_bytes()
        return "the same bytes"

    folder = bench.corpus.derived("dclm", write_files)
    llama = bench.options.llama
    return Comparison(
        experiment="dclm_shards",
        overrides=[
            *("source=files", f"source.path={folder}", f"tokenizer.name={llama}"),
            *("shuffle=none", f"sink.shard_tokens={DCLM_SHARD_TOKENS}", "output_dir=out"),
        ],
        script="pretokenize_data.py",
        replacements={"dataset = dataset.shuffle(seed=args.seed, buffer_size=args.buffer_size)": ""},
        script_arguments=[
            *(f"--dataset={folder}", f"--tokenizer={llama}", "--output_dir=out"),
            *(f"--shard_size={DCLM_SHARD_TOKENS}", f"--num_proc={CORES}"),
        ],
        check=check,
    )


def _k2(bench):
    def write_files(folder):
        (folder / "in/web").mkdir(parents=True, exist_ok=True)
        for number, texts in enumerate(_english(bench)):
            write_jsonl(folder / f"in/web/{number}.jsonl", texts)

    def read_rows(folder):
        rows = [json.loads(line) for line in (folder / "web/0.jsonl").read_bytes().splitlines()]
        assert all(len(row) == 2 and len(row["token_ids"]) == 2048 and row["source"] == "web" for row in rows)
        return rows

    def check(ours, theirs):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(ours / "tokenizer")

        def start_without_spaces(rows):
            text = tokenizer.decode([token for row in rows[:300] for token in row["token_ids"]])
            return "".join(text.split())[:1_000_000]

        our_rows = read_rows(ours)
        their_rows = read_rows(theirs / "out")
        assert our_rows
        assert start_without_spaces(our_rows) == start_without_spaces(their_rows)
        return f"the same text but for white space; {len(our_rows)} rows against {len(their_rows)}"

    folder = bench.corpus.derived("k2", write_files) / "in"
    llama = bench.options.llama
    their_root = "/lustre/scratch/shared-folders/llm_project/bowen.tan/"
    return Comparison(
        experiment="k2_chunks",
        overrides=[f"source.path={folder}", f"tokenizer.name={llama}", "output_dir=out"],
        script="tokenize_datasets.py",
        replacements={
            f"{their_root}chunked_datasets": str(folder),
            f"{their_root}tokenized_datasets": "out",
            "huggyllama/llama-7b": llama,
        },
        check=check,
    )


def _olmo_tokens(bench):
    """Return a folder with English as a token file of OLMo's, wiki_train.npy."""

    def write_files(folder):
        inputs = f"source.path={bench.corpus.files('en', 'jsonl')}"
        command = tokprep(inputs, f"tokenizer.name={bench.options.olmo2}", "sink=olmo", "output_dir=out")
        run(command, bench.work / "tokprep")
        (bench.work / "tokprep/out/train_000000.npy").rename(folder / "wiki_train.npy")

    return bench.corpus.derived("olmo", write_files)


def _olmo(bench):
    def check(ours, theirs):
        import torch

        class TextDataset:
            """Stands in for the class of which the script has pickled an object."""

        for seq_len in range(100, 1000, 100):
            name = f"wiki_train_seq_len_{seq_len}.pt"
            with torch.serialization.safe_globals([(TextDataset, "__main__.TextDataset")]):
                assert torch.load(ours / name) == torch.load(next(theirs.glob(f"**/{name}"))).texts
        return "the same strings"

    folder = _olmo_tokens(bench)
    olmo2 = bench.options.olmo2
    return Comparison(
        experiment="olmo_texts",
        overrides=[
            *(f"source.path={folder}", f"tokenizer.name={olmo2}"),
            *("seq_len=range(100,1000,100)", "collect_dir=out", "-m"),
        ],
        script="dolma_sample_load.py",
        replacements={"data_OLMo2_13b_1124/{indicator}/raw_data/": str(folder), "allenai/OLMo-2-1124-13B": olmo2},
        check=check,
    )


def _oscar(bench):
    def write_files(folder):
        for number, texts in enumerate(_english(bench)):
            rows = [[{"text": paragraph, "text_idx": "#0"} for paragraph in text.split("\n\n")] for text in texts]
            pq.write_table(pa.table({"text": rows}), folder / f"train-{number}.parquet", row_group_size=1000)

    def check(ours, theirs):
        import torch

        assert torch.equal(torch.load(ours / "oscar.en.train.m"), torch.load(theirs / "train-data/oscar.en.train.m"))
        return "the same tensor"

    folder = bench.corpus.derived("oscar", write_files)
    return Comparison(
        experiment="oscar_tensors",
        overrides=["source=files", f"source.path={folder}", "lang=en", "model_id=m", "output_dir=out"],
        script="load_data_oscar.py",
        replacements={
            '"oscar-corpus/mOSCAR"': repr(str(folder)),
            "            lang,\n            streaming": "            streaming",  # A local folder has no configs.
            # The script's pool allows its processes no children, which `datasets` would start even for `num_proc=1`.
            "num_proc=num_proc_map": "num_proc=None",
        },
        script_arguments=["--languages", "en", "--model-id", "m", "--tokenizer", GPT2],
        check=check,
    )
