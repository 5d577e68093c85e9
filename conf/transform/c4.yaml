# @package transform.c4
_target_: tokprep.transforms.C4
max_word_chars: 1000
cut_citations: true
cut_unfinished_lines: false
min_line_words: 3
drop_lorem_ipsum: true
cut_javascript_lines: true
drop_curly_brackets: true
cut_policy_lines: true
min_sentences: auto
limits: null
sources: null
