# @package _global_
defaults:
  - override /source: tokens
  - override /tokenizer: olmo2
  - override /sink: text

source: {dtype: uint32}
tokenizer: {special_text: token}
seq_len: 100
max_rows: 50001
per_file: true

# This replaces the script dolma_sample_load.py. Its settings become these keys:
#
#   root_file, file_list, indicator   source.path
#   the tokenizer                     tokenizer.name
#   dtype                             source.dtype
#   seq_len_list                      a sweep over seq_len
#   the stop at step 50,000           max_rows
#   the folder processed_data         collect_dir
#
# What differs:
# - Plain torch.load opens each list, which is named <stem>_seq_len_<n>.pt. The script pickles a class of its own.
# - A real .npy header is not read as tokens, and a wrong source.dtype is refused.
# - Rows that begin or end with U+FFFD are counted, because they cut a character in two.
