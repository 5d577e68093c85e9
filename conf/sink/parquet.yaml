_target_: tokprep.sinks.Parquet
shard_tokens: 100M
dtype: auto
boundaries: auto  # add position_ids, labels and seq_lengths: true, false, or where the packer pads
