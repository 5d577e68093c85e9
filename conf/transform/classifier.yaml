# @package transform.classifier
_target_: tokprep.transforms.Classifier
model: ???  # a fastText model: a path, hf://OWNER/NAME/FILE or a URL
label: null  # of the documents to keep
min_score: 0.5  # action=plan shows which share a value would keep
sources: null  # in a mix, the entries to which it applies
