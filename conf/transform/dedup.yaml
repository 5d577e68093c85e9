# @package transform.dedup
_target_: tokprep.transforms.Dedup
sources: null
