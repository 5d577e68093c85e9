"""Looking before and after a build: plan, inspect and verify. Each gives plain data, which the command line shows."""
