# @package transform.near_dedup
_target_: tokprep.transforms.NearDedup
ngram: 5  # in words
bands: 14
rows: 8
threshold: null  # a Jaccard similarity such as 0.8, in place of bands and rows
sources: null  # in a mix, the entries to which it applies
