_target_: tokprep.tokenization.Tokenizer
name: openai-community/gpt2  # a Hub id, a folder or a tokenizer's file
revision: null
pattern: null  # for a tiktoken file: a name or a regular expression
add_eos: true
add_bos: false
eos_token: null
extra_tokens: []
special_text: text  # or token
chat_template: null  # a file, or a tokenizer to take it from
engine: auto  # or fastokens, which is quicker on Chinese; or reference
trust_remote_code: false
