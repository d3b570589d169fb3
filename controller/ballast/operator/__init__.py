"""The running operator. Start with `loop.py`, which has the theory.

This file imports nothing, so that the commands can use `scraper.py` without loading kopf.
"""
