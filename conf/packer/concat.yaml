_target_: tokprep.packers.Concat
