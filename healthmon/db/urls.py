"""Parsing of database URLs, and their display without credentials."""

import re

import sqlalchemy as sa

from healthmon.db.url_options import get_option, normalize_options

_DRIVERS = {
    "postgresql": "postgresql+psycopg",
    "postgres": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
    "sqlite": "sqlite",
}
_DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}
_HOST_PATTERN = r"(?:[\w.-]+|\[[\w:.]+\])(?::\d{1,9})?"
_HOST_LIST_PATTERN = re.compile(rf"([^/]*//(?:[^@]*@)?)({_HOST_PATTERN}(?:,{_HOST_PATTERN})+)(?=/)")
_OPTION_PATTERN = re.compile(r"[?&](?:user|password)=[^&]*")
# The optional third part is the Java driver's failover mode, as in `jdbc:mysql:loadbalance://`.
_JDBC_PREFIX_PATTERN = re.compile(r"jdbc:(\w+)(?::[\w-]+)?:(?=//)", re.IGNORECASE)


def parse_database_url(text: str) -> sa.URL:
    """Parse a native or JDBC URL, and set the bundled driver. The message of a ValueError never contains the password.

    Several hosts are returned in libpq's form, as the options `host=a,b` and `port=1,2`.
    """
    text = text.strip()
    if is_jdbc := text.lower().startswith("jdbc"):
        text = _convert_jdbc_syntax(text)
    # SQLAlchemy would take the @ in `//host:1/db?password=a@b` for the end of the credentials.
    text = _OPTION_PATTERN.sub(lambda option: option[0].replace("@", "%40"), text)
    if host_list := _HOST_LIST_PATTERN.match(text):
        text = host_list[1] + text[host_list.end() :]
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise ValueError(
            "invalid database URL; expected a value like postgresql://USER:PASSWORD@HOST/DATABASE"
        ) from None
    scheme = url.drivername.partition("+")[0].lower()
    if scheme not in _DRIVERS:
        raise ValueError(f"the scheme {scheme}:// is not supported; expected postgresql://, mysql:// or sqlite://")
    if scheme != "sqlite" and _has_stray_at_sign(url, text):
        raise ValueError("the password seems to contain @ or /; write them as %40 and %2F, or pass it as ${VARIABLE}")
    if not url.database:
        raise ValueError("the URL has no database name; expected it to end with /DATABASE")
    url = url.set(drivername=_DRIVERS[scheme])
    if scheme == "sqlite":
        return url
    if host_list:
        url = _set_hosts(url, host_list[2].split(","))
    if any(not 0 < port < 65536 for _, port in list_addresses(url)):
        raise ValueError("the URL's port is out of range; expected a number from 1 to 65535")
    url = url.set(query=normalize_options(url, is_jdbc=is_jdbc))
    url = url.set(username=get_option(url, "user"), password=get_option(url, "password"))
    return url.difference_update_query(["user", "password"])


def list_addresses(url: sa.URL) -> list[tuple[str, int]]:
    """Return the host and port of each server in a parsed PostgreSQL or MySQL `url`, in the order to try them."""
    default_port = _DEFAULT_PORTS[url.get_backend_name()] if url.port is None else url.port
    hosts, ports = (",".join(url.normalized_query.get(name, ())).split(",") for name in ("host", "port"))
    if len(hosts) > 1 and len(ports) == len(hosts) and all(map(str.isdecimal, ports)):
        return list(zip(hosts, map(int, ports), strict=True))
    return [(url.host or "", default_port)]


def format_redacted_url(url: sa.URL) -> str:
    """Return `url` without its driver, password and options, any of which might contain a secret."""
    host, port = url.host, url.port
    if url.get_backend_name() != "sqlite" and len(addresses := list_addresses(url)) > 1:
        host, port = addresses[0]
    username = url.username and url.username.partition(":")[0]  # the rest may be a misplaced password
    return sa.URL.create(url.get_backend_name(), username, None, host, port, url.database).render_as_string()


def _convert_jdbc_syntax(text: str) -> str:
    """Return a JDBC URL in SQLAlchemy's syntax, without the escapes of a properties or XML file."""
    text = re.sub(r"\\(?=[:=])", "", text).replace("&amp;", "&")
    if not (prefix := _JDBC_PREFIX_PATTERN.match(text)):
        raise ValueError("unsupported JDBC URL; expected jdbc:postgresql://, jdbc:mysql:// or jdbc:mariadb://")
    return f"{prefix[1]}:{text[prefix.end() :]}"


def _set_hosts(url: sa.URL, addresses: list[str]) -> sa.URL:
    parsed = [sa.make_url(f"{url.drivername}://{address}") for address in addresses]
    hosts, ports = zip(*(list_addresses(address)[0] for address in parsed), strict=True)
    return url.update_query_dict({"host": ",".join(hosts), "port": ",".join(map(str, ports))})


def _has_stray_at_sign(url: sa.URL, text: str) -> bool:
    """Return whether an unescaped `@` caused part of the password to be parsed as host, database or option name."""
    option_names = re.sub(r"=[^&]*", "", text.partition("?")[2])
    return "@" in f"{url.host}{url.database}" or ("@" in option_names and text.count("@") > 1)
