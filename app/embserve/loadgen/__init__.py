"""The load generator of `embserve loadtest`. It never imports torch, so a test starts quickly."""
