# @package transform.pii
_target_: tokprep.transforms.Pii
emails: true
ips: true
sources: null
