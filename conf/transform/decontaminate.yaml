# @package transform.decontaminate
_target_: tokprep.transforms.Decontaminate
path: ???
text_key: auto
ngram: 13
sources: null
# The rest say how to read the benchmarks, as for source=files.
join: "\n"
where: null
chat: false
on_error: fail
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
split: null
revision: null
