_target_: tokprep.sinks.NanoGpt
shard_tokens: null  # always one file
dtype: auto
