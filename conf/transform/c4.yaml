# @package transform.c4
_target_: tokprep.transforms.C4
max_word_chars: 1000  # a line with a longer word is cut out
cut_citations: true
cut_unfinished_lines: false  # true in C4 itself
min_line_words: 3  # a line with fewer is cut out
drop_lorem_ipsum: true  # this removes the document
cut_javascript_lines: true
drop_curly_brackets: true  # this removes the document
cut_policy_lines: true
min_sentences: auto  # 5
limits: null  # FineWeb-2's file for another language, which turns all these rules off
sources: null  # in a mix, the entries to which it applies
