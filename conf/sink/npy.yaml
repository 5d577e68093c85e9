_target_: tokprep.sinks.Npy
shard_tokens: 100M
dtype: auto
