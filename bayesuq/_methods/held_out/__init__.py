"""What rows that a network has not seen say of its noise and its confidence."""
