"""What was said in a run, in no provider's form. How each call turned out comes from the run's state."""
