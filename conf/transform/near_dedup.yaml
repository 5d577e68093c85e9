# @package transform.near_dedup
_target_: tokprep.transforms.NearDedup
ngram: 5  # in words
bands: 14
rows: 8
sources: null  # in a mix, the entries to which it applies
