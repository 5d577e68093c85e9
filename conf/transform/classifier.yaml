# @package transform.classifier
_target_: tokprep.transforms.Classifier
model: ???
label: null
min_score: 0.5
sources: null
