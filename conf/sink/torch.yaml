_target_: tokprep.sinks.Torch
shard_tokens: null
dtype: auto
