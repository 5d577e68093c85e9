_target_: tokprep.sinks.Documents
shard_tokens: 256M
dtype: auto
container: parquet
