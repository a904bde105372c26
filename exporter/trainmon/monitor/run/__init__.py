"""One run: its lifecycle, its numbers, its findings, and the view that readers get."""
