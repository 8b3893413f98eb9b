"""The teams and core rules of a campaign, which config faults change.

Outside DolphinScheduler, a workflow is named TIER_GROUP_SOURCE_SUFFIX. The tier decides whether it is core, and the
group decides its team.
"""

from dataclasses import dataclass
from random import Random

from dev.fault_injection import workload
from dev.fault_injection.receivers import CHANNEL_NAMES

CORE_TIER = "core"
RENAMED_GROUP, REROUTED_GROUP, STORM_GROUP = "alias", "moved", "storm"
_WAREHOUSE_CHANNELS = (["pager"], ["pager", "duty"], ["dingtalk"], ["feishu", "pager"], ["pager"])


@dataclass
class CampaignTeam:
    name: str
    channels: list[str]


class RoutingConfig:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._tier_number = self._temporary_group_number = 1
        # By group. The group that is named after a channel has only that channel.
        self.teams = {channel: CampaignTeam(f"only_{channel}", [channel]) for channel in CHANNEL_NAMES} | {
            STORM_GROUP: CampaignTeam(STORM_GROUP, list(CHANNEL_NAMES)),
            REROUTED_GROUP: CampaignTeam(REROUTED_GROUP, random.sample(CHANNEL_NAMES, 2)),
            RENAMED_GROUP: self._create_team(RENAMED_GROUP),
            self.temporary_group: self._create_team(self.temporary_group),
        }

    @property
    def temporary_group(self) -> str:
        """The group whose team `remove_team` removes."""
        return f"temp{self._temporary_group_number}"

    @property
    def temporary_tier(self) -> str:
        """The tier that is core until `change_core_rules` is called."""
        return f"tier{self._tier_number}"

    @property
    def permanent_team_zones(self) -> dict[str, str]:
        """The time zone of each team whose name never changes."""
        names = [self.teams[group].name for group in (*CHANNEL_NAMES, STORM_GROUP, REROUTED_GROUP)]
        return workload.TEAMS | dict.fromkeys(names, workload.ZONE)

    def rename_team(self) -> None:
        self.teams[RENAMED_GROUP].name += "x"

    def remove_team(self) -> None:
        """Remove the team of `temporary_group`, and add the team that the next call removes."""
        del self.teams[self.temporary_group]
        self._temporary_group_number += 1
        self.teams[self.temporary_group] = self._create_team(self.temporary_group)

    def replace_channels(self) -> None:
        team = self.teams[REROUTED_GROUP]
        team.channels = self._random.sample([name for name in CHANNEL_NAMES if name not in team.channels], 2)

    def change_core_rules(self) -> None:
        self._tier_number += 1

    def build_core_rules(self) -> list[dict[str, str]]:
        return [{"workflow": f"{tier}_*"} for tier in (CORE_TIER, self.temporary_tier)]

    def build_team_configs(self) -> list[dict[str, object]]:
        group_teams: list[dict[str, object]] = [
            {"name": team.name, "match": {"workflow": f"*_{group}_*"}, "page": team.channels, "digest": "mail"}
            for group, team in self.teams.items()
        ]
        return group_teams + [
            {"name": name, "timezone": zone, "page": channels, "digest": "mail"}
            | ({"match": {"project": name}} if zone != workload.ZONE else {})
            for (name, zone), channels in zip(workload.TEAMS.items(), _WAREHOUSE_CHANNELS, strict=True)
        ]

    def _create_team(self, name: str) -> CampaignTeam:
        """Return a team with PagerDuty, whose alerts must be resolved by their key, and one other channel."""
        return CampaignTeam(name, ["duty", self._random.choice([name for name in CHANNEL_NAMES if name != "duty"])])
