"""The application state, and the commands that change it. It imports no Qt."""
