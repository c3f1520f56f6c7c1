"""What `send` returned or raised, as a verdict on its batch."""
