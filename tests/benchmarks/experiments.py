"""The experiments and TokenDataset against the scripts that they replace. Hub data sets are read from local Parquet."""

import json
import os
import runpy
import statistics
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from corpus import write_jsonl
from measuring import in_turn, peer, report_ratio, run, tokprep

FILES = 5  # of the eight English ones, which is over 100 MB


def compare_all(benchmark):
    for case in (_dclm, _k2, _olmo, _oscar):
        name, ours, (script, replacements, *arguments), check = case(benchmark)
        commands = {
            "tokprep": tokprep(f"experiment={name}", *ours),
            "script": peer("script", _find(benchmark, script), json.dumps(replacements), *arguments),
        }
        run(commands["tokprep"], benchmark.work / "tokprep")  # warms the tokenizer cache
        env = {"HF_DATASETS_CACHE": "cache", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        times = in_turn(commands, benchmark.work, benchmark.options.slow_repeats, env=env)
        report_ratio(
            f"{name} ({check(benchmark.work / 'tokprep/out', benchmark.work / 'script')})", times, "script", "tokprep"
        )


def _find(benchmark, name):
    return next(path.resolve() for path in benchmark.options.scripts.iterdir() if path.read_text().startswith(name))


def _english(benchmark):
    return [benchmark.corpus.texts(name) for name in benchmark.corpus.names("en")[:FILES]]


def _dclm(benchmark):
    def make(folder):
        for number, texts in enumerate(_english(benchmark)):
            pq.write_table(pa.table({"text": texts}), folder / f"train-{number}.parquet", row_group_size=1000)

    def check(ours, theirs):
        for name in ("train_000000.npy", "train_000001.npy"):
            assert (ours / name).read_bytes() == (theirs / "out" / name).read_bytes()
        return "the same bytes"

    folder, llama, cores = benchmark.corpus.once("dclm", make), benchmark.options.llama, len(os.sched_getaffinity(0))
    ours = ["source=files", f"source.path={folder}", f"tokenizer.name={llama}", "shuffle=none", "sink.shard_tokens=20M"]
    no_shuffle = {"dataset = dataset.shuffle(seed=args.seed, buffer_size=args.buffer_size)": ""}
    flags = [
        "--dataset",
        folder,
        "--tokenizer",
        llama,
        "--output_dir",
        "out",
        "--shard_size",
        20_000_000,
        "--num_proc",
        cores,
    ]
    return "dclm_shards", [*ours, "output_dir=out"], ("pretokenize_data.py", no_shuffle, *flags), check


def _k2(benchmark):
    def make(folder):
        (folder / "in/web").mkdir(parents=True, exist_ok=True)
        for number, texts in enumerate(_english(benchmark)):
            write_jsonl(folder / f"in/web/{number}.jsonl", texts)

    def check(ours, theirs):
        from transformers import AutoTokenizer

        tokenizer, texts, counts = AutoTokenizer.from_pretrained(ours / "tokenizer"), [], []
        for folder in (ours, theirs / "out"):
            rows = [json.loads(line) for line in (folder / "web/0.jsonl").read_bytes().splitlines()]
            assert {(len(row["token_ids"]), row["source"], len(row)) for row in rows} == {(2048, "web", 2)}
            texts.append("".join(tokenizer.decode([token for row in rows[:300] for token in row["token_ids"]]).split()))
            counts.append(len(rows))
        assert texts[0][:1_000_000] == texts[1][:1_000_000]
        return f"the same text but for white space; {counts[0]} rows against {counts[1]}"

    folder, llama = benchmark.corpus.once("k2", make) / "in", benchmark.options.llama
    root = "/lustre/scratch/shared-folders/llm_project/bowen.tan/"
    paths = {f"{root}chunked_datasets": str(folder), f"{root}tokenized_datasets": "out", "huggyllama/llama-7b": llama}
    return (
        "k2_chunks",
        [f"source.path={folder}", f"tokenizer.name={llama}", "output_dir=out"],
        ("tokenize_datasets.py", paths),
        check,
    )


def _olmo_tokens(benchmark):
    def make(folder):
        arguments = (
            f"source.path={benchmark.corpus.files('en', 'jsonl')}",
            f"tokenizer.name={benchmark.options.olmo2}",
        )
        run(tokprep(*arguments, "sink=olmo", "output_dir=out"), benchmark.work / "tokprep")
        (benchmark.work / "tokprep/out/train_000000.npy").rename(folder / "wiki_train.npy")

    return benchmark.corpus.once("olmo", make)


def _olmo(benchmark):
    def check(ours, theirs):
        import torch

        class TextDataset:
            pass

        for seq_len in range(100, 1000, 100):
            name = f"wiki_train_seq_len_{seq_len}.pt"
            with torch.serialization.safe_globals([(TextDataset, "__main__.TextDataset")]):
                assert torch.load(ours / name) == torch.load(next(theirs.glob(f"**/{name}"))).texts
        return "the same strings"

    folder, olmo2 = _olmo_tokens(benchmark), benchmark.options.olmo2
    ours = [f"source.path={folder}", f"tokenizer.name={olmo2}", "seq_len=range(100,1000,100)", "collect_dir=out", "-m"]
    paths = {"data_OLMo2_13b_1124/{indicator}/raw_data/": str(folder), "allenai/OLMo-2-1124-13B": olmo2}
    return "olmo_texts", ours, ("dolma_sample_load.py", paths), check


def _oscar(benchmark):
    def make(folder):
        for number, texts in enumerate(_english(benchmark)):
            rows = [[{"text": piece, "text_idx": "#0"} for piece in text.split("\n\n")] for text in texts]
            pq.write_table(pa.table({"text": rows}), folder / f"train-{number}.parquet", row_group_size=1000)

    def check(ours, theirs):
        import torch

        assert torch.equal(torch.load(ours / "oscar.en.train.m"), torch.load(theirs / "train-data/oscar.en.train.m"))
        return "the same tensor"

    folder = benchmark.corpus.once("oscar", make)
    ours = ["source=files", f"source.path={folder}", "lang=en", "model_id=m", "output_dir=out"]
    local = {
        '"oscar-corpus/mOSCAR"': repr(str(folder)),
        "            lang,\n            streaming": "            streaming",
    }
    flags = ["--languages", "en", "--model-id", "m", "--tokenizer", "openai-community/gpt2"]
    # Its pool's processes may have no children, which `datasets` would start even for one process.
    return (
        "oscar_tensors",
        ours,
        ("load_data_oscar.py", local | {"num_proc=num_proc_map": "num_proc=None"}, *flags),
        check,
    )


def compare_dataset(benchmark):
    import torch
    from torch.utils.data import DataLoader

    from tokprep import TokenDataset

    path, script = _olmo_tokens(benchmark) / "wiki_train.npy", benchmark.work / "script.py"
    script.write_text(_find(benchmark, "dolma_sample_load.py").read_text().partition("\n")[2])
    theirs = runpy.run_path(str(script))["MemmapTokenDataset"]
    torch.set_num_threads(1)
    for seq_len in (128, 2048):
        datasets = theirs(str(path), seq_len), TokenDataset(Path(path), seq_len, dtype="uint32")
        assert torch.equal(datasets[0][7].long(), datasets[1][7]["input_ids"])
        rows, ratios = np.random.default_rng(0).integers(len(datasets[0]), size=64_000).tolist(), []
        for _ in range(7):
            seconds = []
            for dataset in datasets:
                started = time.perf_counter()
                for _ in DataLoader(dataset, batch_size=32, sampler=rows):
                    pass
                seconds.append(time.perf_counter() - started)
            ratios.append(seconds[0] / seconds[1])
        print(
            f"TokenDataset, seq_len={seq_len}: {statistics.median(ratios):.2f} times the script's rows a second",
            flush=True,
        )
