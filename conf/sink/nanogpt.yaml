_target_: tokprep.sinks.NanoGpt
shard_tokens: null
dtype: auto
