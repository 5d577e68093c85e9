# @package transform.gopher_repetition
_target_: tokprep.transforms.GopherRepetition
max_duplicate_paragraphs: auto
max_duplicate_paragraph_chars: auto
max_duplicate_lines: auto
max_duplicate_line_chars: auto
max_top_2_gram_chars: auto
max_top_3_gram_chars: auto
max_top_4_gram_chars: auto
max_duplicate_5_gram_chars: auto
max_duplicate_6_gram_chars: auto
max_duplicate_7_gram_chars: auto
max_duplicate_8_gram_chars: auto
max_duplicate_9_gram_chars: auto
max_duplicate_10_gram_chars: auto
limits: null
sources: null
