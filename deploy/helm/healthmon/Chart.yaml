apiVersion: v2
name: healthmon
description: Health indicators, paging and a daily digest for batch schedulers
type: application
version: 0.1.0
appVersion: "0.1.0"
