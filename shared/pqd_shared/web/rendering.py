"""Jinja rendering, with autoescaping, and the content security policy."""

import base64
import hashlib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pqd_shared import formatting
from pqd_shared.events import get_itic_region

_PACKAGE = "pqd_shared.web"


@dataclass(frozen=True)
class Pagination:
    """One page of a long list."""

    page: int  # From 1.
    size: int
    total: int

    @property
    def offset(self) -> int:
        return (self.page - 1) * self.size

    @property
    def page_count(self) -> int:
        return max(-(-self.total // self.size), 1)

    def to_json(self) -> dict[str, int]:
        return {"page": self.page, "pages": self.page_count, "total": self.total}


def render_template(package: str, template: str, **context: Any) -> str:
    """Render `template` from `package`'s templates directory. It may import the shared templates."""
    return _get_environment(package).get_template(template).render(context)


@cache
def build_content_policy() -> str:
    """Return the CSP that allows only page.js, page.css and same-origin requests."""
    style, script = (
        base64.b64encode(hashlib.sha256(_read_asset(name).encode()).digest()).decode()
        for name in ("page.css", "page.js")
    )
    return (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; "
        "connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'"
    )


@cache
def _read_asset(name: str) -> Markup:
    return Markup((files(_PACKAGE) / "templates" / name).read_text("utf-8"))


@cache
def _get_environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(_PACKAGE)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"asset": _read_asset, "content_policy": build_content_policy}
    environment.globals |= {"get_itic_region": get_itic_region}
    environment.filters |= {
        "timestamp": formatting.format_timestamp,
        "duration": lambda seconds: formatting.format_duration(seconds).replace(" ", "\xa0"),
        "pluralize": formatting.format_count,
        "thousands": "{:,}".format,
        "percent": lambda ratio, digits=1: "–" if ratio is None else f"{ratio * 100:.{digits}f}\xa0%",
        "humanize": lambda name: name.replace("_", " "),
        "punctuate": lambda text: text[:1].upper() + text[1:].rstrip(".") + "." if text else "",
        "inline_code": _format_inline_code,
    }
    return environment


def _format_inline_code(message: str) -> Markup:
    """Escape `message`, and wrap each span between backticks in <code>."""
    code, parts = Markup("<code>{}</code>"), enumerate(message.split("`"))
    return Markup().join(code.format(part) if index % 2 else part for index, part in parts)
