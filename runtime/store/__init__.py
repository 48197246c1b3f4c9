"""What is kept in files: artifacts, the cache, libraries, requests and tunings."""
