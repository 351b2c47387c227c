"""The timeline of a run, as the editor's page asks for it."""
