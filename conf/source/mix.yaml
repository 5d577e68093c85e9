_target_: tokprep.sources.Mix
sources: null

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
