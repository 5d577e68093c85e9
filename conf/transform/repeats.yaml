# @package transform.repeats
_target_: tokprep.transforms.Repeats
max_period: 13
count: 32
sources: null
