# @package _global_
defaults:
  - override /source: oscar
  - override /sink: torch

source: {join: null}
tokenizer: {special_text: token, add_eos: false}
label: oscar
max_docs: 2M
max_tokens: 100M

# This replaces the script load_data_oscar.py. Its settings become these keys:
#
#   --languages                         a sweep over lang
#   --tokenizer, --model-id             tokenizer.name, model_id
#   --output-dir                        collect_dir
#   --max-concurrent                    resources=parallel with resources.jobs
#   NUM_PROC_BASE                       resources.workers
#   TARGET_TOKENS_PER_LANGUAGE, limit   max_tokens, max_docs
#   trust_remote_code=True              tokenizer.trust_remote_code, which is false by default
#
# What differs:
# - Two-letter codes are mapped to mOSCAR's names. The file, oscar.<lang>.train.<model_id>, has lang as you typed it.
# - Only what max_tokens needs is downloaded.
# - A language with no tokens is an error, and any failure makes the exit code non-zero.
