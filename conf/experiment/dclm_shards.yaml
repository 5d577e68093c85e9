# @package _global_
defaults:
  - override /source: dclm
  - override /tokenizer: llama2

tokenizer: {special_text: token}
sink: {shard_tokens: 1Gi}
shuffle: window
seed: 42
max_tokens: 10Gi

# This replaces the script pretokenize_data.py. Its settings become these keys:
#
#   --dataset, --tokenizer         source.name, tokenizer.name
#   --output_dir                   output_dir
#   --shard_size, --total_tokens   sink.shard_tokens, max_tokens
#   --seed, --buffer_size          seed, shuffle_window
#   --num_proc, --chunk_size       resources.workers; no chunk size is needed
#
# What differs:
# - The shuffled order is tokprep's own. With shuffle=none, the shards equal those of the script without its shuffle.
# - A vocabulary of over 65,536 tokens gets uint32.
# - A text that is not a string stops the job. The script skips it silently.
