"""The views, each of which returns the JSON that the API serves and its template renders."""
