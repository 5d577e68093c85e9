"""From Hydra's arguments and config groups to a job's settings."""
