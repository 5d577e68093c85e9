_target_: tokprep.sinks.Datatrove
shard_tokens: 100M
dtype: auto
