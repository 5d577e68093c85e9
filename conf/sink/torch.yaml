_target_: tokprep.sinks.Torch
shard_tokens: null  # one tensor
dtype: auto
