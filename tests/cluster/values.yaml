# Short times, so that certificates are renewed and orphans are found while the tests run.
controller:
  certificateLifetime: 30s
  orphanGracePeriod: 5s
mountRecovery:
  gracePeriod: 2s
nodeGroups:
  - name: second
    nodeSelector: {kubernetes.io/hostname: node2, kubernetes.io/os: linux}
    pools:
      extra: {location: "file:/srv/extra", reserve: 4294967296, overcommit: 2}
