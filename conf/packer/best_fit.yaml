_target_: tokprep.packers.BestFit
overflow: auto
