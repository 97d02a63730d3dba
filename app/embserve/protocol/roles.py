"""Which role each operation needs, whatever transport carries it."""

from enum import Enum, auto


class Role(Enum):
    ANYONE = auto()
    CALLER = auto()  # Has the API key or the admin token, or the server has no key.
    INSIDER = auto()  # Has the admin token. For the demo on a server without one, CALLER is enough.
    ADMIN = auto()  # Has the admin token.


# A route's operation is the name of its handler. An operation that isn't listed is denied to all.
ROLES = {
    "live": Role.ANYONE,
    "ready": Role.ANYONE,
    "status_page": Role.ANYONE,  # It holds no data, and has the status 401 without the API key.
    "status_data": Role.CALLER,
    "status_examples": Role.CALLER,
    "infer": Role.CALLER,
    "predict": Role.CALLER,
    "recommend": Role.CALLER,
    "stored_item": Role.CALLER,
    "feedback": Role.CALLER,
    "model_feedback": Role.CALLER,
    "server_metadata": Role.CALLER,
    "repository_index": Role.CALLER,
    "model_names": Role.CALLER,
    "model_metadata": Role.CALLER,
    "model_config": Role.CALLER,
    "model_ready": Role.CALLER,
    "model_host": Role.CALLER,
    "value_domains": Role.CALLER,
    # These two also check `see_vocabulary_entries`, which depends on the model.
    "vocabulary_sample": Role.CALLER,
    "key_sample": Role.CALLER,
    "model_statistics": Role.CALLER,
    "all_statistics": Role.CALLER,
    "metrics": Role.CALLER,
    "quality": Role.CALLER,
    "trace": Role.CALLER,
    "openapi": Role.CALLER,
    "swagger_page": Role.CALLER,
    "redoc_page": Role.CALLER,
    "see_why_not_ready": Role.CALLER,
    "see_that_a_route_is_unknown": Role.CALLER,
    "see_vocabulary_entries": Role.INSIDER,
    "list_traces": Role.INSIDER,
    "load": Role.ADMIN,
    "unload": Role.ADMIN,
    "replace_rows": Role.ADMIN,
    "update_items": Role.ADMIN,
}
