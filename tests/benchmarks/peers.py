"""The programs that tokprep is measured against. Each is a function, and writes into the current folder.

    python peers.py FUNCTION ARGUMENT...

Each imports only what it needs, as imports are part of its time.
"""

import glob
import json
import sys


def bare(tokenizer_json, eos, dtype, pattern):
    """Tokenize as fast as a user's own script could: all in memory, with no checks, index or resume."""
    import gigatoken
    import numpy as np

    files = sorted(glob.glob(pattern))
    source = gigatoken.ParquetFileSource(files) if pattern.endswith(".parquet") else gigatoken.JsonlFileSource(files)
    encoded = gigatoken.Tokenizer(tokenizer_json).encode_files(source).layout
    ids = np.asarray(encoded.content.data).astype(dtype)
    document_ends = np.asarray(encoded.offsets.data)[1:]
    np.insert(ids, document_ends, int(eos)).tofile("ids")


def datatrove(tokenizer_json, eos_token, tasks, pattern):
    """Tokenize with datatrove, into the folder `tokens`."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    folder, _, names = pattern.rpartition("/")
    writer = DocumentTokenizer(
        "tokens", tokenizer_name_or_path=tokenizer_json, eos_token=eos_token, shuffle_documents=False
    )
    LocalPipelineExecutor([JsonlReader(folder, glob_pattern=names), writer], tasks=int(tasks), logging_dir="logs").run()


def chat_template(tokenizer_name, template, processes, batch_size, pattern):
    """Encode conversations with `apply_chat_template`, in a pool of processes that take a file at a time."""
    from multiprocessing import Pool

    calls = [(tokenizer_name, template, int(batch_size), path) for path in sorted(glob.glob(pattern))]
    with Pool(int(processes)) as pool:
        pool.starmap(_encode_conversations, calls, chunksize=1)


def _encode_conversations(tokenizer_name, template, batch_size, path):
    """Save a file's ids and its mask, as the two rows of one array."""
    import numpy as np
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    with open(path) as lines:
        conversations = [json.loads(line)["messages"] for line in lines]
    arrays = []
    for start in range(0, len(conversations), batch_size):
        batch = conversations[start : start + batch_size]
        encoded = tokenizer.apply_chat_template(batch, chat_template=template, return_assistant_tokens_mask=True)
        for ids, mask in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True):
            arrays.append(np.array([ids, mask], np.uint32))
    np.save(path.rpartition("/")[2], np.concatenate(arrays, axis=1))


def hydra_app():
    """Start a Hydra app that does nothing."""
    import hydra

    sys.argv[1:] = []
    hydra.main(config_path=None, version_base="1.3")(lambda config: None)()


def script(path, replacements, *arguments):
    """Run somebody's script, with its hard-coded paths and sizes replaced. Its first line is its file name."""
    import runpy

    with open(path) as file:
        text = file.read().partition("\n")[2]
    for old, new in json.loads(replacements).items():
        assert old in text, old
        text = text.replace(old, new)
    with open("script.py", "w") as file:
        file.write(text)
    sys.argv = ["script.py", *arguments]
    runpy.run_path("script.py", run_name="__main__")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
