"""What tokprep is measured against. Each writes bare ids, with an EOS after each document, into the current folder."""

import glob
import json
import sys


def bare(tokenizer_json, eos, dtype, pattern):
    """The fastest thing that a user could write by hand: all in memory, with no checks, index or resume."""
    import gigatoken
    import numpy as np

    files = sorted(glob.glob(pattern))
    source = gigatoken.ParquetFileSource(files) if pattern.endswith(".parquet") else gigatoken.JsonlFileSource(files)
    encoded = gigatoken.Tokenizer(tokenizer_json).encode_files(source).layout
    np.insert(np.asarray(encoded.content.data).astype(dtype), np.asarray(encoded.offsets.data)[1:], int(eos)).tofile(
        "ids"
    )


def datatrove(tokenizer_json, eos_token, tasks, pattern):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    folder, _, names = pattern.rpartition("/")
    writer = DocumentTokenizer(
        "tokens", tokenizer_name_or_path=tokenizer_json, eos_token=eos_token, shuffle_documents=False
    )
    LocalPipelineExecutor([JsonlReader(folder, glob_pattern=names), writer], tasks=int(tasks), logging_dir="logs").run()


def chat_template(name, template, processes, batch, pattern):
    """A process for each core. It writes each file's ids and mask."""
    from multiprocessing import Pool

    with Pool(int(processes)) as pool:
        pool.starmap(_chats_of, [(name, template, int(batch), path) for path in sorted(glob.glob(pattern))], 1)


def _chats_of(name, template, batch, path):
    import numpy as np
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(name), []
    with open(path) as lines:
        talks = [json.loads(line)["messages"] for line in lines]
    for start in range(0, len(talks), batch):
        options = {"chat_template": template, "return_assistant_tokens_mask": True}
        found = tokenizer.apply_chat_template(talks[start : start + batch], **options)
        rows += [np.array(pair, np.uint16) for pair in zip(found["input_ids"], found["assistant_masks"], strict=True)]
    np.save(path.rpartition("/")[2], np.concatenate(rows, axis=1))


def hydra_app():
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
