"""What a job is to make. Nothing here builds anything.

`settings` has the user's settings and their checks, and `identity` says which of them decide the output's bytes.
`resolve` turns them into the objects that a build uses, and `partitions` divides the work.
"""
