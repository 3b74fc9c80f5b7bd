"""The mixture over draws, and the regions that it gives."""
