"""Error classification and retries for hosted APIs. No module here imports an HTTP library."""
