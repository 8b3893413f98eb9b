"""Translation of the options of a database URL, as JDBC drivers and other clients spell them, to one set of names."""

import re
from collections.abc import Sequence

import sqlalchemy as sa

# healthmon applies these two options itself. The drivers receive all others.
SCHEMA_OPTION, TIMEZONE_OPTION = "currentSchema", "serverTimezone"

Options = dict[str, str | Sequence[str]]

# The options that have an equivalent, by lower-case name without punctuation. A JDBC URL's other options only tune the
# Java driver.
_COMMON_NAMES = ("user", "password", "host", "port", "ssl", "sslmode")
_NAMES_BY_BACKEND = {
    "postgresql": {
        **{name: name for name in (*_COMMON_NAMES, "sslrootcert", "sslcert", "sslkey", "sslpassword", "options")},
        **dict.fromkeys(("currentschema", "searchpath"), SCHEMA_OPTION),
        "sslfactory": "sslfactory",
        "targetservertype": "target_session_attrs",
    },
    "mysql": {
        **{name: name for name in _COMMON_NAMES},
        **dict.fromkeys(("servertimezone", "connectiontimezone"), TIMEZONE_OPTION),
        **dict.fromkeys(("sslca", "serversslcert"), "ssl_ca"),
        **dict.fromkeys(("sslverifycert", "verifyservercertificate"), "ssl_verify_cert"),
        "usessl": "ssl",
        "requiressl": "ssl_required",
        "sslcert": "ssl_cert",
        "sslkey": "ssl_key",
    },
}
_TARGET_SESSION_ATTRIBUTES = {
    **dict.fromkeys(("master", "primary"), "primary"),
    **dict.fromkeys(("slave", "secondary"), "standby"),
    **dict.fromkeys(("preferslave", "prefersecondary"), "prefer-standby"),
    "preferprimary": "any",
}
_MYSQL_TLS_MODES = {  # by the names of MySQL's clients, MariaDB's and libpq's
    **dict.fromkeys(("disabled", "disable"), "DISABLED"),
    **dict.fromkeys(("preferred", "prefer"), "PREFERRED"),
    **dict.fromkeys(("required", "require", "trust"), "REQUIRED"),
    "verifyca": "VERIFY_CA",
    **dict.fromkeys(("verifyidentity", "verifyfull"), "VERIFY_IDENTITY"),
}
_SEARCH_PATH_PATTERN = re.compile(r"(?:-c ?|--)search_path=(\S+)")


def get_option(url: sa.URL, name: str) -> str | None:
    """Return the last value of the option `name` in `url`."""
    return url.normalized_query.get(name, (None,))[-1]


def normalize_options(url: sa.URL, *, is_jdbc: bool) -> Options:
    """Return the options of a PostgreSQL or MySQL `url` under their standard names. Raise ValueError if invalid."""
    backend, options = url.get_backend_name(), Options()
    for name, values in url.normalized_query.items():
        standard_name = _NAMES_BY_BACKEND[backend].get(_fold_name(name))
        if standard_name or not is_jdbc:
            options[standard_name or name] = values if name == "host" and len(values) > 1 else values[-1]
        if "password" not in name and re.search(r"[;?]\w+=", str(options.get(standard_name or name))):
            raise ValueError(f"the URL option {name!r} contains another option; expected & between options")
    if backend == "postgresql":
        _translate_postgresql_options(options, is_jdbc)
    else:
        _translate_mysql_options(options)
    return options


def _translate_postgresql_options(options: Options, is_jdbc: bool) -> None:
    is_verified = is_jdbc and "NonValidating" not in options.pop("sslfactory", "")
    if _pop_flag(options, "ssl"):  # the JDBC driver then verifies the server, and libpq does not
        options.setdefault("sslmode", "verify-full" if is_verified else "require")
    if target := options.get("target_session_attrs"):
        options["target_session_attrs"] = _TARGET_SESSION_ATTRIBUTES.get(str(target).lower(), target)
    # PgBouncer rejects the `options` startup parameter, in which Airflow's documentation sets the schema.
    if search_path := _SEARCH_PATH_PATTERN.search(startup_options := str(options.pop("options", ""))):
        options.setdefault(SCHEMA_OPTION, search_path[1])
    if startup_options := _SEARCH_PATH_PATTERN.sub("", startup_options).strip():
        options["options"] = startup_options


def _translate_mysql_options(options: Options) -> None:
    """Replace all TLS flags in `options` by one `sslmode`, and normalize the time zone."""
    is_enabled, is_disabled, is_required, verifies_ca, verifies_host, checks_host = (
        _pop_flag(options, name)
        for name in (
            "ssl",
            "ssl_disabled",
            "ssl_required",
            "ssl_verify_cert",
            "ssl_verify_identity",
            "ssl_check_hostname",
        )
    )
    has_authority = "ssl_ca" in options or "ssl_capath" in options
    if "sslmode" in options:
        mode = _MYSQL_TLS_MODES.get(_fold_name(str(options["sslmode"])))
        if not mode:
            raise ValueError(
                "the URL's TLS mode is invalid; expected DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY"
            )
    elif is_disabled or is_enabled is False:
        mode = "DISABLED"
    elif verifies_host or (has_authority and False not in (verifies_ca, verifies_host, checks_host)):
        mode = "VERIFY_IDENTITY"
    elif verifies_ca or (has_authority and verifies_ca is None):
        mode = "VERIFY_CA"
    else:
        mode = "REQUIRED" if is_enabled or is_required or any(name.startswith("ssl_") for name in options) else ""
    if mode:
        options["sslmode"] = mode
    # LOCAL and SERVER name no zone. An unescaped + in `GMT+8` is decoded as a space.
    if (zone := str(options.pop(TIMEZONE_OPTION, "LOCAL"))).upper() not in ("LOCAL", "SERVER"):
        options[TIMEZONE_OPTION] = zone.replace(" ", "+")


def _pop_flag(options: Options, name: str) -> bool | None:
    if name not in options:
        return None
    if (value := str(options.pop(name)).lower()) not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"the URL option {name!r} is invalid; expected true or false")
    return value in ("true", "yes", "on", "1")


def _fold_name(name: str) -> str:
    return re.sub(r"[-_]", "", name).lower()
