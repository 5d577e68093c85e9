_target_: tokprep.packers.Pad
overflow: auto  # for a document longer than a row: split, truncate or drop
