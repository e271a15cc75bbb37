"""What part `features` is made of: an agent, the stores that it fills, the features and the interfaces."""
