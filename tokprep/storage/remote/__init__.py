"""Files behind hf://, https:// and s3:// URLs. All are read by HTTP range requests, with one policy for retries."""
