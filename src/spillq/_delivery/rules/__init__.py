"""What is sent when, and what becomes of entries that fail. Nothing here does I/O or reads a clock."""
