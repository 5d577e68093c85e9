"""datatrove's side of quality.py. It needs spaCy, and jieba for Chinese, but not tokprep.

python quality_peers.py TEXTS.jsonl VERDICTS.jsonl [LANGUAGE_SCRIPT.yml]
"""

import json
import sys
import time
from pathlib import Path

import yaml
from datatrove.data import Document
from datatrove.pipeline import filters
from datatrove.utils.text import split_into_words


def fineweb_filters():
    return [
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    ]


def fineweb_2_filters(path):
    limits = yaml.safe_load(path.read_text())

    def chosen(*keys):
        return {key: limits[key] for key in keys} | {"language": path.stem}

    turned_off = dict.fromkeys(["dup_para_frac", "dup_line_char_frac", "dup_para_char_frac"], 0)
    lengths = ("min_avg_word_length", "max_avg_word_length")
    return [
        filters.GopherRepetitionFilter(**turned_off, **chosen("dup_line_frac", "top_n_grams", "dup_n_grams")),
        filters.FineWebQualityFilter(
            short_line_thr=1, char_duplicates_ratio=0.1, **chosen("line_punct_thr", "new_line_ratio")
        ),
        filters.GopherQualityFilter(stop_words=limits["stopwords"], **chosen(*lengths, "max_non_alpha_words_ratio")),
    ]


def main(texts_path, verdicts_path, limits_path=None):
    """Write what is left of each text, with the words of both. Print the CPU seconds of the filters alone."""
    chain = fineweb_2_filters(Path(limits_path)) if limits_path else fineweb_filters()
    language = chain[0].language
    split_into_words("This loads spaCy.", language)
    seconds = 0
    with open(texts_path) as lines, open(verdicts_path, "w") as verdicts:
        for line in lines:
            text = json.loads(line)["text"]
            document = Document(text, "id")
            started = time.process_time()
            is_kept = all(step.filter(document) is True for step in chain)
            seconds += time.process_time() - started
            words = {version: split_into_words(version, language) for version in {text, document.text}}
            print(json.dumps({"left": document.text if is_kept else None, "words": words}), file=verdicts)
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
