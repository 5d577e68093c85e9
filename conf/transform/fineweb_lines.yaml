# @package transform.fineweb_lines
_target_: tokprep.transforms.FinewebLines
min_sentence_lines: auto
max_short_lines: auto
max_duplicate_line_chars: auto
max_breaks_per_word: auto
short_line_chars: 30
limits: null
sources: null
