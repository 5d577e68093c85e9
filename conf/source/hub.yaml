_target_: tokprep.sources.Hub
name: ???
config: null
data_dir: null
split: train
revision: null
lang: ${lang}
languages: null
text_key: auto
join: "\n"
where: null
on_error: fail  # or skip
max_document_bytes: 64Mi
