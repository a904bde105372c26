"""Log directories: files to bytes, bytes to records, records to points."""
