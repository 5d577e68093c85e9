_target_: tokprep.sinks.Llmc
shard_tokens: 100M
dtype: auto
