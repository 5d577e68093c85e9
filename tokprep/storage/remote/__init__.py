"""Read files behind hf://, https:// and s3:// URLs, all by HTTP range requests.

- `listing` finds the files that a URL stands for.
- `file` reads one of them like a local file, and `prefetch` downloads its bytes before they are needed.
- `hub` and `s3` know the two services: how to list, where to download from, and what a refusal means.
- `links` holds what the workers of a job share.
- `http` sends the requests, and retries those that fail. `certificates` says which servers it trusts.
"""
