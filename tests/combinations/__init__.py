"""Random combinations of tokprep's features, built with kills and checked against an oracle.

    python -m tests.combinations FIRST_SEED COUNT [--release CHECKOUT]

`corpus` makes a combination's inputs and settings from its seed alone. `trial` builds it, with kills. `oracle` checks
an output against the inputs, without any of tokprep's code. `running` is the command.
"""
