# @package transform.decontaminate
_target_: tokprep.transforms.Decontaminate
path: ???  # the benchmarks: a file, folder, glob or URL, or a list of them
text_key: auto
ngram: 13  # in words
sources: null  # in a mix, the entries to which it applies
