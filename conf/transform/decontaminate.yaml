# @package transform.decontaminate
_target_: tokprep.transforms.Decontaminate
path: ???  # the benchmarks: a file, folder, glob or URL, or a list of them
text_key: auto
ngram: 13  # in words
sources: null  # in a mix, the entries to which it applies
# The rest say how to read the benchmarks, as for source=files.
join: "\n"  # null makes each field and each list element an item of its own
where: null
chat: false
on_error: fail  # or skip, replace
max_document_bytes: 64Mi
format: auto
encoding: null
records: null
document_per: file
separator: null
header: true
delimiter: auto
quoted: true
escape: null
split: null  # all splits
revision: null
