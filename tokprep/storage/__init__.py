"""Files, local and remote: finding them, fetching them, and writing them so that a crash leaves no half."""
