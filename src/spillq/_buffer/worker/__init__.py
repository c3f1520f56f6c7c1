"""All I/O on the store. Entries are durable in a new place before the old one is deleted."""
