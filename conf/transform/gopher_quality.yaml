# @package transform.gopher_quality
_target_: tokprep.transforms.GopherQuality
min_words: auto
max_words: auto
min_mean_word_chars: auto
max_mean_word_chars: auto
max_hashes_per_word: auto
max_ellipses_per_word: auto
max_bullet_lines: auto
max_ellipsis_lines: auto
min_words_with_letter: auto
min_stop_words: auto
stop_words: null
limits: null
sources: null
