"""Frozen records and enums that every other package shares, with their own small rules."""
