apiVersion: v2
name: aenv
description: Runs AI agents' code in microVMs, behind E2B's API
type: application
version: 0.1.0
appVersion: 0.1.0
