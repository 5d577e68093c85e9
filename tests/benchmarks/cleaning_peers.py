"""The processes that cleaning.py runs beside tokprep's command. datatrove's MinHash needs spaCy."""

import json
import os
import sys


def own_share(*arguments):
    """The CPU time of `Job.run()` in a command's own process, and in all of its processes."""
    from tokprep import Job
    from tokprep.cli import main

    def timed(job, run=Job.run):
        before, result = os.times(), run(job)
        own_user, own_system, *workers, _ = (now - then for now, then in zip(os.times(), before, strict=True))
        spent.update(own=own_user + own_system, all=own_user + own_system + sum(workers))
        return result

    spent, Job.run, sys.argv[1:] = {}, timed, arguments
    try:
        main()
    finally:
        print(json.dumps(spent))


def dedup(folder, tokenizer_json, tasks):
    from datatrove.pipeline.dedup import ExactDedupConfig, ExactDedupFilter, ExactDedupSignature, ExactFindDedups

    config = ExactDedupConfig(content_getter=_text)
    _run([_reader(folder), _hashing(ExactDedupSignature("signatures", config), "hash_fc")], tasks)
    _run([ExactFindDedups("signatures", "duplicates", config)], 1)
    _run([_reader(folder), ExactDedupFilter("duplicates", config), _writer(tokenizer_json)], tasks)


def near_dedup(folder, tokenizer_json, tasks):
    from datatrove.pipeline import dedup as steps

    _run([_reader(folder), _hashing(steps.MinhashDedupSignature("signatures"), "_hash_func")], tasks)
    _run([steps.MinhashDedupBuckets("signatures", "buckets")], steps.MinhashConfig().num_buckets, workers=tasks)
    _run([steps.MinhashDedupCluster("buckets", "duplicates")], 1)
    _run([_reader(folder), steps.MinhashDedupFilter("duplicates"), _writer(tokenizer_json)], tasks)


def _text(document) -> str:  # datatrove asks for the annotation
    return document.text


def _hashing(step, attribute):
    """datatrove 0.10.1 passes strings to xxhash, which no longer takes those."""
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
