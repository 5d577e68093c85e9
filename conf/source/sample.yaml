_target_: tokprep.sources.Sample
lang: ${lang}
text_key: auto
join: "\n"
where: null
keep: []
on_error: fail
max_document_bytes: 64Mi
