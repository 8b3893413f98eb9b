# The simulated month: June 2026, after two weeks without faults. Times are in `timezone`.
schema: dolphinscheduler-3.2.2-postgresql
timezone: Asia/Shanghai
start: "2026-05-18 00:00"
seed: 1

# `tasks` maps each task to its duration in seconds. They run in order, after `upstreams` and before `child`.
workflows:
  ods_orders: {project: trade, cron: "0 0 1 * * ? *", tasks: {extract: 240, load: 360}}
  dwd_orders: {project: trade, cron: "0 5 1 * * ? *", upstreams: [ods_orders, dim_members], tasks: {join: 480}, child: dwd_checks}
  dwd_checks: {project: trade, tasks: {count: 60}}
  ads_gmv: {project: trade, cron: "0 15 1 * * ? *", upstreams: [dwd_orders], tasks: {build: 420, export: 180}}
  dim_members: {project: member, cron: "0 0 1 * * ? *", tasks: {extract: 120, merge: 240}}
  ads_retention: {project: member, cron: "0 30 1 * * ? *", upstreams: [dim_members], tasks: {build: 300}}
  partner_feed: {project: member, cron: "0 10 1/6 * * ? *", tasks: {fetch: 90}}
  ods_clicks: {project: marketing, cron: "0 0 2 * * ? *", tasks: {extract: 200, load: 200}}
  广告日报: {project: marketing, cron: "0 20 2 * * ? *", upstreams: [ods_clicks], tasks: {汇总: 150}}

faults:
  - {at: "2026-06-02 01:00", kind: fail, workflow: ods_orders, task: load, repair_seconds: 1500}
  - {at: "2026-06-03 01:00", kind: retry, workflow: ods_orders, task: load}
  - {at: "2026-06-05 01:00", kind: slow, workflow: ods_orders, factor: 2.5}
  - {at: "2026-06-07 01:05", kind: slow, workflow: dwd_orders, factor: 12}
  - {at: "2026-06-09 01:00", kind: hang, workflow: dim_members, task: merge, repair_seconds: 7200}
  - {at: "2026-06-11 01:00", kind: late, workflow: ods_orders, seconds: 900}
  - {at: "2026-06-12 01:00", kind: drop, workflow: dim_members, repair_seconds: 1800}
  - {at: "2026-06-13 07:10", kind: fail, workflow: partner_feed, repair_seconds: 1200} # in the maintenance window
  - {at: "2026-06-15 01:15", kind: stop, workflow: ads_gmv, seconds: 600, repair_seconds: 9000}
  - {at: "2026-06-16 01:05", kind: fail, workflow: dwd_checks, repair_seconds: 600, resume: true}
  - {at: "2026-06-18 00:55", kind: outage, seconds: 2400, repair_seconds: 600}
  - {at: "2026-06-20 07:10", kind: drop, workflow: partner_feed}
  - {at: "2026-06-20 13:10", kind: drop, workflow: partner_feed}
  - {at: "2026-06-24 14:00", kind: backfill, workflow: ods_orders, dates: ["2026-06-20 01:00", "2026-06-21 01:00"],
     failing_dates: ["2026-06-21 01:00"]}
  - {at: "2026-06-25 11:00", kind: manual, workflow: dim_members, fails: true}
  - {at: "2026-06-25 12:00", kind: manual, workflow: ods_orders, dry: true}
  - {at: "2026-06-26 02:00", kind: drop, workflow: ods_clicks}
  - {at: "2026-06-27 01:00", kind: retry, workflow: dim_members, task: merge}
  - {at: "2026-06-28 01:00", kind: fail, workflow: dim_members, task: merge, repair_seconds: 2400, resume: true}
  - {at: "2026-06-29 00:55", kind: outage, seconds: 1500, repair_seconds: 600}
  - {at: "2026-06-30 01:00", kind: fail, workflow: ods_orders, task: load}
  - {at: "2026-06-30 01:30", kind: slow, workflow: ads_retention, factor: 4}
  - {at: "2026-06-30 02:00", kind: late, workflow: ods_clicks, seconds: 200}
