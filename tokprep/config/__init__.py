"""Turn a command line and the config groups in conf/ into a job's settings.

1. `arguments` quotes and reorders what was typed, so that Hydra reads it as it was meant.
2. Hydra composes a config. For a caller in Python, `composing` drives it.
3. `composed` turns that config into plain settings, from which `build_stage` makes a `Job`.

`keys` collects what the settings' fields declare, `mistakes` rewords Hydra's errors, and `location` finds conf/.
"""
