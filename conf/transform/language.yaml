# @package transform.language
_target_: tokprep.transforms.Language
model: hf://cis-lmu/glotlid/model_v3.bin  # or the path or URL of another fastText model
keep: null  # a list of languages; by default, the job's lang
min_score: 0.65
sources: null  # in a mix, the entries to which it applies
