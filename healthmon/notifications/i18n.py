"""The message formatter, which translates messages and formats times for one team."""

from datetime import datetime, tzinfo

from healthmon.locales import load_translations, mark_message
from healthmon.utils.text import sanitize_line
from healthmon.utils.units import format_duration

_CONFIG_WARNING_MESSAGES = {
    "no_core": mark_message("%(subject)s has no core workflow, so none of its failures can page; add a `core` rule"),
    "idle_rule": mark_message("the core rule %(subject)s matches no workflow"),
    "no_fires": mark_message(
        "the core rule %(subject)s has `done_by`, but matches no scheduled workflow; use `max_age`"
    ),
    "idle_dependency": mark_message("the dependency %(subject)s matches no upstream or no downstream workflow"),
    "no_route": mark_message(
        "the team %(subject)s owns core workflows but has no `page` channel; its pages go to %(detail)s"
    ),
    "schedules": mark_message(
        "%(subject)s has %(detail)s schedules that cannot be evaluated, so their misfires are not detected"
    ),
    "warning": mark_message("%(subject)s: %(detail)s"),
    "undelivered": mark_message("delivery to the channel %(subject)s is failing: %(detail)s"),
}


class MessageFormatter:
    """A formatter of messages and times in one team's language and time zone.

    A message id is an English literal with `%(name)s` placeholders. Pass all other text as values, which are neither
    translated nor interpreted. After changing a message id, run `python -m dev.generators.catalogs`.
    """

    def __init__(self, language: str, zone: tzinfo) -> None:
        self.language, self._zone, self._translations = language, zone, load_translations(language)

    def format_message(self, message_id: str, /, **values: object) -> str:
        return self._translations.gettext(message_id) % values

    def format_plural(self, singular_id: str, plural_id: str, count: int, /, **values: object) -> str:
        """Format the plural form that the language uses for `count`, which is also the value of `%(count)d`."""
        return self._translations.ngettext(singular_id, plural_id, count) % {"count": count, **values}

    def format_config_warning(self, code: str, subject: str, detail: str) -> str:
        return self.format_message(
            _CONFIG_WARNING_MESSAGES[code], subject=sanitize_line(subject), detail=sanitize_line(detail, 400)
        )

    def format_time(self, timestamp: float, now: float | None = None) -> str:
        """Format `timestamp` as a local time, with the date unless it equals the date of `now`."""
        local_time = datetime.fromtimestamp(timestamp, self._zone)
        is_today = now is not None and datetime.fromtimestamp(now, self._zone).date() == local_time.date()
        return local_time.strftime("%H:%M" if is_today else "%Y-%m-%d %H:%M")

    def format_date(self, timestamp: float) -> str:
        return datetime.fromtimestamp(timestamp, self._zone).strftime("%Y-%m-%d")

    def format_duration(self, seconds: float) -> str:
        return format_duration(seconds)

    def join_names(self, names: list[str], max_names: int) -> str:
        # Translators: the separator between the names in a list.
        joined = self.format_message(", ").join(names[:max_names])
        if (omitted_count := len(names) - max_names) <= 0:
            return joined
        return self.format_plural(
            "%(names)s and %(count)d more", "%(names)s and %(count)d more", omitted_count, names=joined
        )
