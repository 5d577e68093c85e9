# @package transform.gopher_repetition
_target_: tokprep.transforms.GopherRepetition
# auto takes the number beside it, or that of `limits`. null turns a rule off.
max_duplicate_paragraphs: auto  # 0.3
max_duplicate_paragraph_chars: auto  # 0.2
max_duplicate_lines: auto  # 0.3
max_duplicate_line_chars: auto  # 0.2
max_top_2_gram_chars: auto  # 0.2
max_top_3_gram_chars: auto  # 0.18
max_top_4_gram_chars: auto  # 0.16
max_duplicate_5_gram_chars: auto  # 0.15
max_duplicate_6_gram_chars: auto  # 0.14
max_duplicate_7_gram_chars: auto  # 0.13
max_duplicate_8_gram_chars: auto  # 0.12
max_duplicate_9_gram_chars: auto  # 0.11
max_duplicate_10_gram_chars: auto  # 0.1
limits: null  # for another language than English: the path or URL of FineWeb-2's file, such as fra_Latn.yml
sources: null  # in a mix, the entries to which it applies
