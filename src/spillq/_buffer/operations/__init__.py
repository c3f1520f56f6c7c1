"""Limits and order, as steps that run under the lock and never block."""
