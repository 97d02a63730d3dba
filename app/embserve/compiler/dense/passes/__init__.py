"""The passes that rewrite the IR so that it does less work."""
