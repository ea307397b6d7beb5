"""Where bytes live: a local folder or an object store."""
