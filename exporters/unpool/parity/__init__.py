"""Checking a model or an engine against a reference."""

from unpool.parity.checking import verify
from unpool.parity.result import Check, Result

__all__ = ["Check", "Result", "verify"]
