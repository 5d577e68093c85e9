# @package transform.language
_target_: tokprep.transforms.Language
model: hf://cis-lmu/glotlid/model_v3.bin
keep: null
min_score: 0.65
sources: null
