"""The lock, and the threads, wake-ups and callbacks around it."""
