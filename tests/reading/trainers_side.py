"""The steps of `.ci/training`. `build` runs in the project's environment, and the others in a trainer's."""

import importlib.util
import json
import math
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tokprep

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tokprep/data/sample"
SINKS = ("npy", "megatron", "datatrove", "olmo", "llmc", "nanogpt", "mds", "litdata", "torch")


def build():
    from tokprep.sources import Files

    for sink in SINKS:
        source = Files(path=SAMPLE / "en.jsonl")
        tokprep.Job(source=source, tokenizer="bytes", sink=sink, seq_len=64, output_dir=sink).run()
    for lang in ("en", "fr"):
        texts = [json.loads(line)["text"] for line in (SAMPLE / f"{lang}.jsonl").read_bytes().splitlines()]
        records = (json.dumps({"id": number, "text": f"{number} {text}"}) for number, text in enumerate(texts * 30))
        Path(f"{lang}.jsonl").write_text("\n".join(records))
        source = Files(path=f"{lang}.jsonl", keep=["id"])
        tokprep.Job(source=source, tokenizer="bytes", val_fraction=0.1, output_dir=f"outputs/{lang}").run()


def read():
    from torch.utils.data import DataLoader

    assert tokprep.__file__.startswith(sys.prefix), tokprep.__file__
    for absent in ("hydra", "pyarrow", "tokenizers", "transformers", "huggingface_hub", "yaml", "psutil", "urllib3"):
        assert importlib.util.find_spec(absent) is None, absent
    text = json.loads((SAMPLE / "en.jsonl").read_bytes().splitlines()[0])["text"]
    datasets = {sink: tokprep.TokenDataset(sink, 64, labels=True, position_ids=True) for sink in SINKS}
    for dataset in datasets.values():
        assert text.encode()[:63] in bytes(token for token in dataset[0]["input_ids"].tolist() if token < 256)
        assert (dataset.vocab_size, dataset.eos_id, dataset.pad_id) == (257, 256, 256)
        assert dataset.token_bytes.tolist() == [1] * 256 + [0]
        assert dataset.origins(0)[0] == {"input": str(SAMPLE / "en.jsonl"), "record": 1}
    assert len(tokprep.TokenDataset("megatron/*.bin", 64, position_ids=True)) == len(datasets["megatron"])
    conversations = tokprep.TokenDataset(ROOT / "tests/fixtures/format_2_with_columns", labels=True)
    assert conversations[0]["labels"][19] == ord("b")

    mix = tokprep.TokenMix(datasets, [(90, dict.fromkeys(SINKS, 1))])
    loader = DataLoader(mix, 9, sampler=tokprep.TokenSampler(mix, shuffle=False), num_workers=1)
    expected = [datasets[name][row]["labels"].tolist() for name, row in map(mix.locate, range(90))]
    assert [row for batch in loader for row in batch["labels"].tolist()] == expected
    print(f"Read {len(SINKS)} formats with numpy, torch, msgspec and xxhash alone.")


def train():
    def stop_and_resume(checkpoint, ranks):
        return _example(checkpoint, "--stop-after=13", ranks=ranks) + _example(checkpoint)

    with ThreadPoolExecutor(2) as threads:
        runs = [
            threads.submit(stop_and_resume, "--checkpoint=moved.pt", ranks=2),
            threads.submit(stop_and_resume, "--checkpoint=resumed.pt", ranks=1),
            threads.submit(_example),
            threads.submit(_example, "--explain=17"),
        ]
    moved, resumed, whole, explained = (run.result() for run in runs)

    assert len(_losses(whole)) == 40 and _losses(resumed) == _losses(whole)
    assert _losses(whole)[-1] < 0.7 * _losses(whole)[0]
    scores = re.findall(r"validation outputs/(?:en|fr): (\S+) bits per byte", whole)
    assert len(scores) == 2 and all(3 < float(score) < 6 for score in scores)  # An untrained model needs 8.
    assert resumed.splitlines()[-2:] == whole.splitlines()[-2:]

    # Two ranks add up their gradients in another order, so their losses differ in the last digits.
    assert all(math.isclose(*pair, rel_tol=1e-4) for pair in zip(_losses(moved), _losses(whole), strict=True))

    assert len(re.findall(r"outputs/(en|fr), row \d+: .*\1\.jsonl.*'id'", explained)) == 8
    print("A resumed run of examples/train.py has the same losses, also after two ranks began it.")


def torchrun():
    """Run `torchrun` with the remaining arguments.

    Its store would listen on every interface. So one is opened on the loopback address first, which it then shares.
    """
    from torch.distributed import TCPStore, run

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    run.main([f"--master-addr={host}", f"--master-port={store.port}", *sys.argv[2:]])


def _example(*arguments, ranks=1):
    launcher = ["-I", __file__, "torchrun", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    example = [ROOT / "examples/train.py", "outputs/en", "outputs/fr", "--steps=40", *arguments]
    return subprocess.check_output([sys.executable, *launcher, *example], text=True, timeout=600)


def _losses(printed):
    return [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", printed)]


if __name__ == "__main__":
    {"build": build, "read": read, "train": train, "torchrun": torchrun}[sys.argv[1]]()
