"""From a conversation to its ids and its loss mask. All of it runs in workers.

conversation -> rendering (template, replies, turns) -> encoding
"""
