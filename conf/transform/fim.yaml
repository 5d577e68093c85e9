# @package transform.fim
_target_: tokprep.transforms.Fim
rate: 0.5
spm_rate: 0.5
prefix_token: null
suffix_token: null
middle_token: null
sources: null
