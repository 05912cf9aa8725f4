"""The web page and the HTTP APIs."""
