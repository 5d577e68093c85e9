_target_: tokprep.sinks.Jsonl
shard_tokens: 100M
dtype: auto
boundaries: auto
