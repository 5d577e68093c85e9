#!/usr/bin/env bash
# The trainers' own readers, for the tests and the benchmark. Their declared dependencies do not resolve beside
# transformers 5, and their readers need few of them.
set -euo pipefail
pip install -q boto3 google-cloud-storage humanize loguru orjson fire
pip install -q --no-deps megatron-core==0.16.1 datatrove==0.10.1 ai2-olmo-core==3.0.0 trl==1.20.0 \
  accelerate cached-path dataclass-extensions importlib_resources bettermap \
  mosaicml-streaming==0.13.0 brotli python-snappy cramjam zstd catalogue pillow \
  litdata==0.2.76 lightning-utilities tifffile
