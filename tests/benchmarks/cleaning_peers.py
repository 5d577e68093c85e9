"""The programs that cleaning.py runs besides tokprep's own command. Each is a function.

python cleaning_peers.py FUNCTION ARGUMENT...
"""

import json
import os
import sys


def own_share(*arguments):
    """Run a command of tokprep. Print the CPU seconds of `Job.run()` in its own process, and in all processes."""
    from tokprep import Job
    from tokprep.cli import main

    cpu_seconds = {}
    run_job = Job.run

    def run_and_measure(job):
        before = os.times()
        result = run_job(job)
        after = os.times()
        own = after.user + after.system - before.user - before.system
        workers = after.children_user + after.children_system - before.children_user - before.children_system
        cpu_seconds.update(own=own, all=own + workers)
        return result

    Job.run = run_and_measure
    sys.argv[1:] = arguments
    try:
        main()
    finally:  # `main` ends with `sys.exit`.
        print(json.dumps(cpu_seconds))


def dedup(folder, tokenizer_json, tasks):
    """Remove exact copies with datatrove, and tokenize the rest."""
    from datatrove.pipeline.dedup import ExactDedupConfig, ExactDedupFilter, ExactDedupSignature, ExactFindDedups

    config = ExactDedupConfig(content_getter=_text)
    _run([_reader(folder), _with_working_hash(ExactDedupSignature("signatures", config), "hash_fc")], tasks)
    _run([ExactFindDedups("signatures", "duplicates", config)], 1)
    _run([_reader(folder), ExactDedupFilter("duplicates", config), _writer(tokenizer_json)], tasks)


def near_dedup(folder, tokenizer_json, tasks):
    """Remove near copies with datatrove's MinHash, which needs spaCy, and tokenize the rest."""
    from datatrove.pipeline import dedup as steps

    _run([_reader(folder), _with_working_hash(steps.MinhashDedupSignature("signatures"), "_hash_func")], tasks)
    _run([steps.MinhashDedupBuckets("signatures", "buckets")], steps.MinhashConfig().num_buckets, workers=tasks)
    _run([steps.MinhashDedupCluster("buckets", "duplicates")], 1)
    _run([_reader(folder), steps.MinhashDedupFilter("duplicates"), _writer(tokenizer_json)], tasks)


def _text(document) -> str:  # datatrove checks this annotation.
    return document.text


def _with_working_hash(step, attribute):
    """Replace a step's hash function. That of datatrove 0.10.1 passes strings to xxhash, which takes only bytes."""
    from xxhash import xxh64_intdigest

    assert hasattr(step, attribute)
    setattr(step, attribute, lambda text: xxh64_intdigest(text.encode()))
    return step


def _reader(folder):
    from datatrove.pipeline.readers import JsonlReader

    return JsonlReader(folder, glob_pattern="*.jsonl")


def _writer(tokenizer_json):
    from datatrove.pipeline.tokens import DocumentTokenizer

    return DocumentTokenizer(
        "tokens", tokenizer_name_or_path=tokenizer_json, eos_token="<|endoftext|>", shuffle_documents=False
    )


def _run(pipeline, tasks, workers=-1):
    from datatrove.executor import LocalPipelineExecutor

    LocalPipelineExecutor(pipeline, tasks=int(tasks), workers=int(workers)).run()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
