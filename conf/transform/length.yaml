# @package transform.length
_target_: tokprep.transforms.Length
min_chars: null  # 200, if none of the four is set
max_chars: null
min_tokens: null  # BOS and EOS aside
max_tokens: null
sources: null  # in a mix, the entries to which it applies
