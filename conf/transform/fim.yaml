# @package transform.fim
_target_: tokprep.transforms.Fim
rate: 0.5
spm_rate: 0.5  # the rest of those are PSM
prefix_token: null  # by default, the three that the vocabulary has
suffix_token: null
middle_token: null
sources: null  # in a mix, the entries to which it applies
