# @package transform.dedup
_target_: tokprep.transforms.Dedup
sources: null  # in a mix, the entries to which it applies
