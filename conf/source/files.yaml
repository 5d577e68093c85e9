_target_: tokprep.sources.Files
path: ???  # a file, folder, glob or URL, or a list of them
text_key: auto
join: "\n"
where: null
on_error: fail  # or skip
max_document_bytes: 64Mi
format: auto  # or json, parquet, arrow, csv, tsv, text
encoding: null
document_per: file  # of plain text; or line, paragraph
quoted: true  # CSV and TSV
split: train  # of a folder from DatasetDict.save_to_disk
revision: null  # for hf:// URLs
