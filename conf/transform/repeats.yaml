# @package transform.repeats
_target_: tokprep.transforms.Repeats
max_period: 13  # in tokens
count: 32
sources: null  # in a mix, the entries to which it applies
