# @package transform.gopher_quality
_target_: tokprep.transforms.GopherQuality
# auto takes the number beside it, or that of `limits`. null turns a rule off.
min_words: auto  # 50
max_words: auto  # 100000
min_mean_word_chars: auto  # 3
max_mean_word_chars: auto  # 10
max_hashes_per_word: auto  # 0.1
max_ellipses_per_word: auto  # 0.1
max_bullet_lines: auto  # 0.9
max_ellipsis_lines: auto  # 0.3
min_words_with_letter: auto  # 0.8
min_stop_words: auto  # 2
stop_words: null  # by default eight English ones, or those of `limits`
limits: null  # for another language than English: the path or URL of FineWeb-2's file, such as fra_Latn.yml
sources: null  # in a mix, the entries to which it applies
