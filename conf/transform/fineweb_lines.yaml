# @package transform.fineweb_lines
_target_: tokprep.transforms.FinewebLines
# auto takes the number beside it, or that of `limits`. null turns a rule off.
min_sentence_lines: auto  # 0.12
max_short_lines: auto  # 0.67
max_duplicate_line_chars: auto  # 0.01
max_breaks_per_word: auto  # 0.3
short_line_chars: 30
limits: null  # for another language than English: the path or URL of FineWeb-2's file, such as fra_Latn.yml
sources: null  # in a mix, the entries to which it applies
