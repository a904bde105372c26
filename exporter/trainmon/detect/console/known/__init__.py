"""Errors that many people have met, with their fixes: one table for each subject."""
