_target_: tokprep.packers.Concat
overflow: auto
