"""`Input.resolve`: the values that an approval covers."""

import dataclasses
import datetime
import json
import os
import secrets
import subprocess
import sys
import threading
import uuid
import zoneinfo
from typing import Annotated, Any

import pytest
from pydantic import AfterValidator, BaseModel, Field, PrivateAttr, SecretStr, field_serializer, model_validator

from callstream import Context, Tool, tool
from callstream._tools.snapshots import summarize_arguments


def resolve_input(function, value, generated_defaults=None):
    stored = json.loads(json.dumps(generated_defaults))
    return tool(function, name="target").input_schema.resolve(value, stored)


class Audit(BaseModel, frozen=True):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    created: datetime.datetime = Field(default_factory=lambda: datetime.datetime.now(zoneinfo.ZoneInfo("Asia/Tokyo")))
    nonce: bytes = Field(default_factory=lambda: os.urandom(16))


@dataclasses.dataclass
class Line:
    sku: str
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)
    serial: str = dataclasses.field(default_factory=secrets.token_hex, init=False)


class Batch(BaseModel):
    audit: Audit
    id: uuid.UUID = Field(default_factory=uuid.uuid4)

    def __init__(self, **fields):
        super().__init__(**fields)


class Order(BaseModel):
    lines: list[Line]
    audit: Audit = Field(default_factory=Audit)
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    reference: str = ""

    @model_validator(mode="after")
    def derive_reference(self):
        self.reference = f"order-{self.id}"
        return self


def test_generated_defaults_are_replayed_at_any_depth():
    def submit(order: Order, batch: Batch, key: str = Field(default_factory=secrets.token_hex)): ...

    value = {"order": {"lines": [{"sku": "a"}, {"sku": "b"}]}, "batch": {"audit": {}}}
    first = resolve_input(submit, value)
    second = resolve_input(submit, value, first.generated_defaults)
    assert second == first
    assert first.display_arguments["order"]["lines"][1]["id"] == str(second.arguments["order"].lines[1].id)
    assert second.arguments["order"].audit.created.tzinfo == zoneinfo.ZoneInfo("Asia/Tokyo")
    assert resolve_input(submit, value).digests["order"] != first.digests["order"]


def test_changed_default_new_parameter_and_new_validator_change_digests():
    def before(amount: int, dry_run: bool = True, tags: list[str] = ["a"], note: str = ""): ...  # noqa: B006

    def after(
        amount: Annotated[int, AfterValidator(lambda amount: amount * 100)],
        dry_run: bool = False,
        tags: list[str] = ["b"],  # noqa: B006
        note: str = "",
        cascade: bool = True,
    ): ...

    first = resolve_input(before, {"amount": "50"})
    second = resolve_input(after, {"amount": "50"}, first.generated_defaults)
    assert (first.normalized_input, first.generated_defaults) == ({"amount": 50}, None)
    assert second.display_arguments == {"amount": 5000, "dry_run": False, "tags": ["b"], "note": "", "cascade": True}
    assert [name for name, digest in second.digests.items() if first.digests.get(name) == digest] == ["note"]


def test_display_includes_excluded_fields_and_omits_context():
    class Transfer(BaseModel):
        account: str = Field("main", exclude=True)
        amount: float

        @field_serializer("amount")
        def round_amount(self, amount):
            return round(amount)

    def send(context: Context, transfer: Transfer): ...

    resolved = resolve_input(send, {"transfer": {"amount": 1.4}})
    assert resolved.display_arguments == {"transfer": {"account": "main", "amount": 1.4}}


def test_private_attribute_set_by_validator_changes_digest():
    hosts = {"main": "staging"}

    class Database(BaseModel):
        alias: str
        _host: str = PrivateAttr("")

        def model_post_init(self, context):
            self._host = hosts[self.alias]

    def drop(database: Database): ...

    first = resolve_input(drop, {"database": {"alias": "main"}})
    hosts["main"] = "production"
    assert resolve_input(drop, {"database": {"alias": "main"}}).digests != first.digests


def test_secrets_are_masked_and_only_configured_ones_are_compared():
    passwords = ["first-password"]

    def connect(
        password: Annotated[SecretStr, Field(default_factory=lambda: SecretStr(passwords[-1]))],
        token: Annotated[SecretStr, Field(default_factory=lambda: SecretStr(secrets.token_hex()))],
    ): ...

    first = resolve_input(connect, {})
    assert first.display_arguments == {"password": "**********", "token": "**********"}
    assert set(first.generated_defaults.values()) == {"**********"}
    assert resolve_input(connect, {}, first.generated_defaults).digests == first.digests
    passwords.append("second-password")
    second = resolve_input(connect, {}, first.generated_defaults)
    assert second.digests["password"] != first.digests["password"]
    assert second.arguments["password"].get_secret_value() == "second-password"


class BrokenRepr:
    def __repr__(self):
        raise RuntimeError


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    "default", [object(), BrokenRepr(), CYCLE, threading.Lock(), float("nan"), b"\xff", "\ud800", {(1, 2): 3}, print]
)
def test_any_default_has_a_json_display_value(default):
    def handler(value: Annotated[Any, Field(default_factory=lambda: default)]): ...

    resolved = resolve_input(handler, {})
    assert resolved.arguments["value"] is default
    assert b"value" in json.dumps(resolved.display_arguments, allow_nan=False, ensure_ascii=False).encode()


def test_digests_do_not_depend_on_the_process():
    arguments = "{'tags': set('abcdefgh'), 'sentinel': object(), 'key': print}"
    program = f"from callstream._tools.snapshots import summarize_arguments; print(summarize_arguments({arguments})[1])"
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "random"})
    _, digests = summarize_arguments({"tags": set("abcdefgh"), "sentinel": object(), "key": print})
    assert output.decode().strip() == str(digests)


def test_root_union_displays_the_value_that_the_handler_receives():
    options = [{"properties": {"ids": {"type": "array"}}, "required": ["ids"]}, {"required": ["ids"]}]
    resolved = Tool.from_schema("target", "", {"anyOf": options}, print).input_schema.resolve({"ids": "[1, 2]"})
    assert resolved.arguments == resolved.normalized_input == resolved.display_arguments == {"ids": "[1, 2]"}


def test_schema_defaults_are_displayed_but_not_passed():
    options = {"type": "object", "properties": {"dry_run": {"type": "boolean", "default": True}}}
    schema = {"properties": {"options": options, "limit": {"default": 5}}}
    resolved = Tool.from_schema("target", "", schema, print).input_schema.resolve({"options": {}})
    assert resolved.arguments == {"options": {}}
    assert resolved.display_arguments == {"options": {"dry_run": True}, "limit": 5}
