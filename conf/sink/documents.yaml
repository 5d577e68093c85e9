_target_: tokprep.sinks.Documents
shard_tokens: 256M  # this sink counts each byte of text as a token
dtype: auto
container: parquet  # or jsonl
