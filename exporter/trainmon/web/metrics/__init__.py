"""The samples that a scrape returns."""
