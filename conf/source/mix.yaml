_target_: tokprep.sources.Mix
sources: null  # by name: preset (default: files), its keys, lang, weight, max_epochs

# For each source that does not set them itself
text_key: null
join: "\n"
where: null
keep: null
chat: null
chat_fields: null
train_on: null
close_last_reply: null
on_error: null
max_document_bytes: null
