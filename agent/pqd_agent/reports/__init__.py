"""Event queries, charts, and HTML and CSV reports, for both the pages and the commands."""
