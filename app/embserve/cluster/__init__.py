"""Tables on the shards of a Ray cluster. Only `actors` imports Ray."""
