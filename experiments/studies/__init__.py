"""Many runs as one study: a comparison or a sweep."""
