"""Reads the user's own configuration. It may hold secrets, so it is apart from recipes and is never printed."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from buildtool.errors import UsageError
from buildtool.formats import byte_sizes
from buildtool.recipe import recipe_paths, validation_errors, yaml_reader
from buildtool.recipe.schema import RecipeSection

CONFIG_VERSION = 1


def _url_validator(*schemes: str) -> AfterValidator:
    """Return a validator that accepts a URL with a host and one of these schemes."""

    def check(value: str) -> str:
        try:
            parts = urlsplit(value)
            is_valid = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or re.search(r"[\s|]", value):
            prefixes = ", ".join(f"{scheme}://" for scheme in schemes)
            raise ValueError(f"expected a URL that starts with {prefixes}")
        return value

    return AfterValidator(check)


class CacheSettings(RecipeSection):
    """The `cache` section, which chooses the compiler cache and a shared cache."""

    engine: Literal["auto", "ccache", "sccache", "none"] = Field(
        default="auto",
        description=(
            "`auto` takes ccache if it is installed. It takes sccache for TLS, S3, distributed compiles, "
            "and a password with characters that a URL must escape."
        ),
    )
    size: Annotated[int, BeforeValidator(byte_sizes.parse_size)] = Field(
        default=5 * 2**30, description="The size of the local cache. The default is `5G`."
    )
    remote: Annotated[str, _url_validator("redis", "rediss", "http", "https", "s3")] | None = Field(
        default=None,
        description=(
            "A shared cache: `redis://`, `rediss://`, `http://` or `https://` for WebDAV, or "
            "`s3://BUCKET/PREFIX`. A user name goes in the URL."
        ),
    )
    password: str | None = Field(
        default=None, description="The password for Redis or HTTP, with no URL escapes."
    )
    endpoint: Annotated[str, _url_validator("http", "https")] | None = Field(
        default=None,
        description=(
            "The URL of an S3 service other than AWS. Credentials come from the usual `AWS_*` variables "
            "and files."
        ),
    )
    region: str | None = Field(default=None, description="The region of the S3 bucket.")

    @property
    def address(self) -> str | None:
        """Return the URL at which the shared cache listens, or None if there is none or it is AWS's own S3."""
        return self.endpoint if str(self.remote).startswith("s3:") else self.remote


class DistributedSettings(RecipeSection):
    """The `distributed` section, which names an sccache-dist cluster to compile on."""

    scheduler: Annotated[str, _url_validator("http", "https")] = Field(
        description="The URL of an sccache-dist scheduler."
    )
    token: str = Field(description="The scheduler's token for clients.")
    jobs: Annotated[int, Field(gt=0)] | None = Field(
        default=None, description="The compiles to have in flight. The default is the cluster's cores."
    )


class UserConfig(RecipeSection):
    """The content of the user's config.yaml."""

    version: int = Field(
        CONFIG_VERSION,
        alias="schema",
        ge=1,
        le=CONFIG_VERSION,
        description="The number of the configuration's format.",
    )
    cache: CacheSettings = Field(default_factory=CacheSettings, description="The compiler cache.")
    distributed: DistributedSettings | None = Field(default=None, description="A cluster to compile on.")

    @model_validator(mode="after")
    def _check_engine_can_distribute(self) -> Self:
        if self.distributed and self.cache.engine in ("ccache", "none"):
            raise ValueError("distributed compiles need cache.engine auto or sccache")
        return self


def user_config_path() -> Path:
    """Return the file that BUILDTOOL_CONFIG names, or else config.yaml in the user's configuration folder."""
    chosen_path = os.environ.get("BUILDTOOL_CONFIG")
    if chosen_path:
        return Path(chosen_path).expanduser()
    import platformdirs

    return platformdirs.user_config_path("buildtool") / "config.yaml"


def load_user_config() -> UserConfig:
    """Return the user's configuration, or the defaults if the default file doesn't exist."""
    path = user_config_path()
    if not path.exists() and not os.environ.get("BUILDTOOL_CONFIG"):
        return UserConfig()
    document = yaml_reader.read_document(path, may_be_empty=True)

    def expand_variables(value: Any, keys: yaml_reader.KeyPath) -> Any:
        """Return the value at `keys` with its variables expanded, and without keys that have no value."""
        if isinstance(value, dict):
            return {
                key: expand_variables(item, (*keys, key)) for key, item in value.items() if item is not None
            }
        if isinstance(value, str):
            return recipe_paths.expand_variables(value, document.location_of(keys))
        return value

    try:
        return UserConfig.model_validate(expand_variables(document.data, ()))
    except ValidationError as error:
        explained = validation_errors.explain_validation_error(error, [document], UserConfig)
        # The error is not chained, since pydantic's own text quotes the values, which may be secrets.
        raise UsageError(explained.message, explained.hint, id="invalid-user-config") from None
