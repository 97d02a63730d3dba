"""The routes' JSON bodies. Bodies with tensors are parsed natively, and are here for OpenAPI."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from embserve.errors import suggest


class Error(BaseModel):
    error: str


class Readiness(BaseModel):
    live: bool
    ready: bool


class NotReady(Readiness, Error):
    pass


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class Host(BaseModel):
    model_version: str
    embserve: str
    cpu: str
    isa: str
    cores: int
    memory_bytes: int
    gpu: str | None
    threads: int
    http_workers: int


class IndexEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "UNAVAILABLE"]
    reason: str


class IndexRequest(BaseModel):
    ready: bool = Field(False, description="List only the models that are ready.")


class RepositoryRequest(BaseModel):
    parameters: dict[str, Any] = {}


class RowUpdate(BaseModel):
    ids: list[int] | None = None
    keys: list[str | int] | None = Field(None, description="In place of ids. A new key adds a row.")
    rows: list[list[float]] = Field(description="One for each id, as wide as the table.")


class UpdateReceipt(BaseModel):
    name: str
    version: str
    update: int = Field(description="A replica has these rows once its last_update reaches this.")


class ItemUpdate(BaseModel):
    items: list[dict[str, Any]] = Field([], description="Each has its key, and the columns to set.")
    remove: list[str | int] = []


class ItemReceipt(BaseModel):
    name: str
    update: int = Field(description="A replica has this once its last_item_update reaches it.")


def _row_of_a_reply(value: Any) -> int | str:
    if isinstance(value, str):
        return value
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and 0 <= value < 2**31 and value == int(value):
        return int(value)
    raise ValueError("send an item's key as a string, or a position from 0")


Clicked = Annotated[int | str, PlainValidator(_row_of_a_reply, json_schema_input_type=int | str)]


class Feedback(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    request_id: str = Field(description="The reply's X-Request-Id.")
    # `fail_fast` stops at the first bad value. Describing a million would block the event loop.
    clicked: Annotated[list[Clicked], Field(fail_fast=True)] | None = Field(
        None, description="Strings are items' keys, and numbers are positions in the reply."
    )
    labels: Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(fail_fast=True)] | None = (
        Field(None, description="In place of `clicked`: one for each row returned.")
    )
    weights: (
        Annotated[list[Annotated[float, Field(ge=0, le=1e38)]], Field(fail_fast=True)] | None
    ) = None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in self.model_extra or ():
            raise ValueError(
                f"unknown key {key[:100]!r}; {suggest(key[:100], Feedback.model_fields)}"
            )
        if (self.clicked is None) == (self.labels is None):
            raise ValueError("send either 'clicked' or 'labels'")
        kind, count = "clicks" if self.clicked else "labels", len(self.clicked or self.labels or ())
        if self.weights is not None and len(self.weights) != count:
            raise ValueError(f"there are {count} {kind}, but {len(self.weights)} weights")
        return self


class FeedbackReceipt(BaseModel):
    counted: bool = Field(description="False for what this replica knows to be a repeat.")


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: dict[str, Any] | None = None


class WantedOutput(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class InferParameters(BaseModel):
    timeout: int | None = Field(None, description="Microseconds.")
    top_k: int | None = Field(None, description="Return only the best rows, with their `index`.")
    top_k_by: str | None = Field(None, description="The output to rank by; by default the first.")
    trace: bool = False
    explain: bool = Field(False, description="Say what the model made of each input.")
    binary_data_output: bool = False


class InferRequest(BaseModel):
    id: str | None = None
    inputs: list[Tensor]
    outputs: list[WantedOutput] | None = None
    parameters: InferParameters | None = None


class InferReply(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[Tensor]
    explanation: dict[str, Any] | None = None
    trace: dict[str, Any] | None = None


class PredictRequest(BaseModel):
    instances: list[Any] = Field(description="The rows, each an object of inputs.")
    context: dict[str, Any] | None = Field(None, description="Inputs that all rows share.")
    top_k: int | None = Field(None, description="Return only the best rows, with their `index`.")
    top_k_by: str | None = Field(None, description="The output to rank by; by default the first.")
    outputs: list[str] | None = None
    timeout: int | None = Field(None, description="Microseconds.")
    trace: bool = False
    explain: bool = Field(False, description="Say what the model made of each input.")


class PredictReply(BaseModel):
    predictions: list[Any]
    explanation: dict[str, Any] | None = None
    trace: dict[str, Any] | None = None


class RecommendRequest(BaseModel):
    context: dict[str, Any] | None = Field(None, description="The user's inputs.")
    top_k: int = 10
    filter: dict[str, Any] | None = Field(None, description="A filter in MongoDB's form.")
    exclude: list[str | int] | None = Field(None, description="Keys never to return.")
    include: list[str | int] | None = Field(None, description="Keys to rank in any case.")
    retrieve: int | None = Field(None, description="How many items reach the ranker.")
    similar_to: list[str | int] | None = Field(None, description="Their mean vector is the query.")
    rank_by: str | dict[str, float] | None = Field(None, description="Outputs and columns.")
    limit_per: dict[str, int] | None = Field(None, description="The most results with one value.")
    fields: list[str] | None = Field(None, description="Columns to return.")
    outputs: list[str] | None = Field(None, description="The ranker's outputs to return.")
    exact: bool = Field(False, description="Search every item.")
    timeout: int | None = Field(None, description="Microseconds.")
    trace: bool = False
    explain: bool = Field(False, description="Say what the model made of each input.")


class RecommendedItem(BaseModel):
    item: str | int
    score: float
    fields: dict[str, Any] | None = None
    outputs: dict[str, Any] | None = None


class RecommendReply(BaseModel):
    items: list[RecommendedItem]
    explanation: dict[str, Any] | None = None
    trace: dict[str, Any] | None = None


def request_body(model: type[BaseModel]) -> dict[str, Any]:
    """Returns the OpenAPI for a body that its route parses itself, to ignore the Content-Type."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(part: Any) -> Any:
        if isinstance(part, dict) and "$ref" in part:
            return inlined(definitions[part["$ref"].rpartition("/")[2]])
        if isinstance(part, dict):
            return {key: inlined(value) for key, value in part.items()}
        return [inlined(item) for item in part] if isinstance(part, list) else part

    content = {"application/json": {"schema": inlined(schema)}}
    return {"requestBody": {"required": "required" in schema, "content": content}}
