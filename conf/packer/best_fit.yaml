_target_: tokprep.packers.BestFit
