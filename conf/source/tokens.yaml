_target_: tokprep.sources.Tokens
path: ???  # an output folder, or token files
dtype: null  # of files that have neither a header nor an index
split: train
keep: []  # of the fields that an output has kept
train_on: assistant  # as an output's loss mask has it; or all
