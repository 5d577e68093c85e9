_target_: tokprep.sinks.Parquet
shard_tokens: 100M
dtype: auto
boundaries: auto
