_target_: tokprep.sources.Sample
lang: ${lang}
text_key: auto
join: "\n"
where: null
keep: []  # fields to store with each document
on_error: fail  # or skip, replace
max_document_bytes: 64Mi
