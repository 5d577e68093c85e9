_target_: tokprep.sinks.Megatron
shard_tokens: 10B
dtype: auto
