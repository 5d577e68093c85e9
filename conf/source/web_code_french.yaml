# An example of a mix. StarCoderData is gated: accept its terms on the Hub first.
defaults:
  - mix
  - _self_

sources:
  web: {preset: fineweb_edu, weight: 70}
  code: {preset: hub, name: bigcode/starcoderdata, data_dir: python, weight: 20}
  french: {preset: fineweb2, lang: fr, weight: 10}
suggests:
  label: web_code_french
  max_tokens: 1B
