_target_: tokprep.sinks.Litdata
shard_tokens: 16Mi
dtype: auto
