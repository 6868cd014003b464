apiVersion: v2
name: holdfast
description: Turns the disks inside each node into persistent volumes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
