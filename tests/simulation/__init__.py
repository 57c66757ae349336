"""A seeded simulation for test_invariants.py: a faulty scripted model, a faulty transport, tools and a user.

The oracle's facts come from the bytes that were sent and the handlers that ran, never from callstream's state.
"""
