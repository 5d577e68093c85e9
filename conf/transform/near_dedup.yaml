# @package transform.near_dedup
_target_: tokprep.transforms.NearDedup
ngram: 5
bands: 14
rows: 8
threshold: null
sources: null
