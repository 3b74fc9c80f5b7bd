"""Questions about rows that a fit has, or has not, seen."""
