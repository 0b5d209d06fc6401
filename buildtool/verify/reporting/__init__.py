"""What the user is shown of a check: its summary, its scope, why it failed, and the saved report."""
