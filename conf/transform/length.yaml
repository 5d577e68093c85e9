# @package transform.length
_target_: tokprep.transforms.Length
min_chars: null
max_chars: null
min_tokens: null
max_tokens: null
sources: null
