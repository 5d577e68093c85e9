# @package transform.domains
_target_: tokprep.transforms.Domains
path: ???
field: url
sources: null
