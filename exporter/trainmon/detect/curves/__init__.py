"""Trouble that shows in the logged values. Every detector sees every point, in bounded memory."""
