"""What a job is to make: its settings, their checks, its identity, and all of that resolved. Nothing here builds."""
