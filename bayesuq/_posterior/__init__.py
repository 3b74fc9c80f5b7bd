"""A fit's state: how it is made, predicted from, exported and saved."""
