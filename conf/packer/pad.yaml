_target_: tokprep.packers.Pad
overflow: auto
