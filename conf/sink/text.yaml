_target_: tokprep.sinks.Text
shard_tokens: 100M
dtype: auto
container: pt
