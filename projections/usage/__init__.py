"""What model requests used and cost."""
