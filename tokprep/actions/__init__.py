"""What can be done with a job besides building it: plan, inspect, verify and search.

Each action returns plain data. `cli/views.py` shows that on a terminal, and `html.py` as a page.
"""
