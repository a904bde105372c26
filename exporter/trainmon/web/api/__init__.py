"""The JSON API, which the page and the relay read."""
