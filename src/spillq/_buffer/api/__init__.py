"""What users call. Arguments are checked, and users' code is run, here and outside the lock."""
