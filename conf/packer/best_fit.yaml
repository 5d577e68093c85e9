_target_: tokprep.packers.BestFit
overflow: auto  # for a document longer than a row: split, truncate or drop
