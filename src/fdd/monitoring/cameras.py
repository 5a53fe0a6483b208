"""The cameras to monitor, from URLs and a TOML file. Only `Camera.url` ever holds a credential."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fdd.errors import SettingError
from fdd.monitoring.conditions import parse_conditions

SCHEMES = ("rtsp", "rtsps", "http", "https")
CAMERA_KEYS = ("url", "name", "ignore")
USER_INFO = re.compile(r"://.*@", re.DOTALL)
# Foscam, Reolink and Xiongmai cameras take credentials as parameters, in the query or the path.
SECRET_PARAMETER = re.compile(r"((?:pass|pw|token|secret|key|auth|sig|credential)\w*|\bp)=[^&]*", re.IGNORECASE)


@dataclass(frozen=True)
class Camera:
    """A stream, the name that all output uses for it, and the conditions not to report."""

    name: str
    url: str = field(repr=False)
    ignored: frozenset[str] = frozenset()


def is_url(path: Path) -> bool:
    """Return whether a path argument is really a URL, which an error message must not quote."""
    return re.match(r"\w{2,}:/", path.as_posix()) is not None


def redact_url(url: str) -> str:
    """Return `url` without its user information, and with the values of secret parameters masked.

    >>> redact_url("rtsp://admin:p@ss@gate:554/live?channel=1&password=secret")
    'rtsp://gate:554/live?channel=1&password=***'
    """
    return SECRET_PARAMETER.sub(r"\1=***", USER_INFO.sub("://", url))


def load_cameras(urls: Iterable[str], config: Path | None, ignored: frozenset[str]) -> tuple[list[Camera], list[str]]:
    """Return the valid cameras under distinct names, and an error message for each invalid one.

    Raises `SettingError` if `config` is not a TOML file of [[camera]] tables.
    """
    entries = [(f"URL {index}", {"url": url}) for index, url in enumerate(urls, 1)]
    if config is not None:
        entries += [(f"{config}: camera {index}", entry) for index, entry in enumerate(_read_config(config), 1)]
    cameras: dict[str, Camera] = {}
    errors = []
    for location, entry in entries:
        try:
            camera = _parse_camera(entry, ignored)
        except SettingError as error:
            errors.append(f"{location}: {error}")
            continue
        name, count = camera.name, 1
        while name in cameras:
            count += 1
            name = f"{camera.name} #{count}"
        cameras[name] = replace(camera, name=name)
    return list(cameras.values()), errors


def _read_config(path: Path) -> list[dict[str, Any]]:
    if is_url(path):
        raise SettingError("--config expects a TOML file, got a URL; pass URLs as arguments")
    try:
        config = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SettingError(f"{path}: {error.strerror}") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise SettingError(f"{path} is not valid UTF-8 TOML: {error}") from error
    entries = config.pop("camera", [])
    if config or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SettingError(f"{path}: expected only [[camera]] tables, got the key {next(iter(config), 'camera')!r}")
    return entries


def _parse_camera(entry: dict[str, Any], ignored: frozenset[str]) -> Camera:
    if unknown := [key for key in entry if key not in CAMERA_KEYS]:
        raise SettingError(f"unknown key {unknown[0]!r}; expected {', '.join(CAMERA_KEYS)}")
    url = entry.get("url")
    name = entry.get("name", "")
    ignore = entry.get("ignore", [])
    if not isinstance(url, str) or not isinstance(name, str):
        raise SettingError("url is required, and url and name must be strings")
    if not isinstance(ignore, list):
        raise SettingError('ignore must be a list of conditions, such as ["moved"]')
    url = _normalize_url(url.strip())
    return Camera(redact_url(name or url), url, ignored | parse_conditions(map(str, ignore)))


def _normalize_url(url: str) -> str:
    """Return `url` with a lowercase scheme, as FFmpeg requires. Raises `SettingError`, without quoting the URL."""
    scheme, separator, remainder = url.partition("://")
    if not separator or scheme.lower() not in SCHEMES:
        raise SettingError(f"the URL must start with one of {', '.join(f'{name}://' for name in SCHEMES)}")
    try:
        parts = urlsplit(url)
        # An unescaped delimiter in a password would send the rest of the password to the wrong host.
        is_valid = parts.hostname and parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise SettingError(
            "the URL has an invalid host or port, or an unescaped character; in a password or a parameter, write "
            "@ as %40, / as %2F, ? as %3F, # as %23, [ as %5B and ] as %5D"
        )
    return f"{scheme.lower()}://{remainder}"
