"""What the command line does, imported only once a command runs."""
