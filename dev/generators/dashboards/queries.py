"""PromQL builders whose results are correct with several replicas, backfilled history and any label value."""

from dataclasses import dataclass, replace

from healthmon.export.openmetrics import BACKFILL_INSTANCE

JOB_MATCHER = 'job=~"$job"'


def build_variable_matchers(*labels: str) -> tuple[str, ...]:
    """Return a label matcher for the dashboard variable of each of `labels`.

    The matchers use raw strings, because Grafana's escaping of quotes differs between versions.
    """
    return tuple(f"{label}=~`${{{label}:regex}}`" for label in labels)


def build_selector(metric: str, *matchers: str) -> str:
    return f"healthmon_{metric}{{{', '.join((JOB_MATCHER, *matchers))}}}"


@dataclass(frozen=True)
class QueryScope:
    """The series of one level, such as `project`, that a dashboard's variables select."""

    level: str
    identity_labels: tuple[str, ...]  # the labels that identify one series
    matchers: tuple[str, ...]
    has_history: bool = False

    def replace_window(self, window: str) -> "QueryScope":
        return replace(self, matchers=(*self.matchers, f'window="{window}"'))

    def include_history(self) -> "QueryScope":
        return replace(self, has_history=True)

    def build_selector(self, metric: str, *matchers: str) -> str:
        return build_selector("_".join(filter(None, (self.level, metric))), *self.matchers, *matchers)

    def build_series_query(self, metric: str, *matchers: str, by: str = "") -> str:
        """Return a query with one series per `identity_labels`, even if two replicas export it in a failover."""
        aggregation = f"max by ({', '.join(filter(None, (*self.identity_labels, by)))})"
        live_query = f"{aggregation} ({self.build_selector(metric, *matchers)})"
        if not self.has_history:
            return live_query
        # Extend only backfilled samples. Extending live ones would hide an outage and show a stopped replica.
        backfill_selector = self.build_selector(metric, *matchers, f'instance="{BACKFILL_INSTANCE}"')
        return f"({live_query} or {aggregation} (last_over_time({backfill_selector}[1d])))"

    def build_sum_query(self, metric: str, label: str = "", values: str = "") -> str:
        matchers = [f'{label}=~"{values}"'] if values else []
        return f"sum({self.build_series_query(metric, *matchers, by=label)})"

    def build_grouped_sum_query(self, metric: str, label: str) -> str:
        return f"sum by ({label}) ({self.build_series_query(metric, by=label)})"

    def build_age_query(self, metric: str) -> str:
        return f"time() - {self.build_series_query(metric)}"


def build_ratio_query(numerator: str, denominator: str) -> str:
    """Return a division query whose result is absent, rather than NaN, if `denominator` is zero."""
    return f"({numerator}) / ({denominator} > 0)"


# Rates of several sources cannot be averaged, so these queries compute them from the counts.


def build_failure_rate_query(scope: QueryScope) -> str:
    failures = f"{scope.build_sum_query('runs', 'outcome', 'failed')} + {scope.build_sum_query('recovered_runs')}"
    return build_ratio_query(failures, scope.build_sum_query("runs", "outcome", "succeeded|failed"))


def build_blocked_rate_query(scope: QueryScope) -> str:
    return build_ratio_query(scope.build_sum_query("blocked_runs"), scope.build_sum_query("runs", "outcome"))


def build_misfire_rate_query(scope: QueryScope) -> str:
    return build_ratio_query(
        scope.build_sum_query("fires", "verdict", "late|missed"),
        scope.build_sum_query("fires", "verdict", "on_time|late|missed"),
    )


def build_fluctuation_query(scope: QueryScope) -> str:
    fluctuation = scope.build_series_query("runtime_fluctuation_ratio")
    weighted_sum = f"sum({fluctuation} * {scope.build_series_query('fluctuation_samples')})"
    return build_ratio_query(weighted_sum, scope.build_sum_query("fluctuation_samples"))
