"""Plain typed data and what tags mean. No I/O."""
