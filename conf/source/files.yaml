_target_: tokprep.sources.Files
path: ???  # a file, folder, glob or URL, or a list of them
text_key: auto
join: "\n"
where: null
keep: []  # fields to store with each document
chat: false  # whether records are conversations
chat_fields: null  # such as {prompt: question, completion: answer}
train_on: assistant  # or last, all
close_last_reply: false
on_error: fail  # or skip, replace
max_document_bytes: 64Mi
format: auto  # or json, parquet, arrow, csv, tsv, text, wet
encoding: null
records: null  # JSON: the dotted path of a list of records
document_per: file  # plain text: or line, paragraph
separator: null  # plain text: the string between documents
header: true  # CSV and TSV, like the next three
delimiter: auto
quoted: true
escape: null
split: train  # of a folder or an archive whose names mark splits; null for all
revision: null  # for hf:// URLs
