_target_: tokprep.sinks.Olmo
shard_tokens: 100M
dtype: auto
