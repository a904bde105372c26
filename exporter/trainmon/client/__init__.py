"""Code that runs inside the training process. Importing it loads the standard library only."""
