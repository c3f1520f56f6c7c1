"""Entries in bulk, and the bytes that they are stored as. docs/disk-format.md gives the layout."""
