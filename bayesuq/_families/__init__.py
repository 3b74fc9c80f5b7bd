"""What is known of distributions, apart from any model."""
