"""`doctor`: what a job has to work with, what is wrong with it, and what to do about that."""
