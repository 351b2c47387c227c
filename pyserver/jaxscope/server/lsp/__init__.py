"""What every feature needs of the protocol: documents, Markdown, messages and settings."""
