"""All that differs between operating systems: files, locks, threads, forks and signals."""
