_target_: tokprep.packers.Pad
