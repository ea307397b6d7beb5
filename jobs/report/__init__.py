"""Reports as HTML pages, with their tables and figures."""
