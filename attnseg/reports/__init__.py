"""Self-contained HTML reports, which load no other file and make no network request."""
