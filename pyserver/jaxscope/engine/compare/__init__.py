"""Making a saved call two ways, and finding the first line where they part."""
