_target_: tokprep.packers.Concat
overflow: auto  # for a document longer than a row: split, truncate or drop
