_target_: tokprep.sinks.Mds
shard_tokens: 16Mi
dtype: auto
