_target_: tokprep.sources.Tokens
path: ???
dtype: null
split: train
keep: []
train_on: assistant
