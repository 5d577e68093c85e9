"""The config groups. Hydra's compose API finds them as the module `tokprep.conf`."""
